#include "evaluate/evaluate.h"

#include "dataset/cases.h"
#include "runtime/parallel.h"

namespace nnunet {

Evaluation Evaluation::from_label_scheme(const fs::path& truth_directory,
                                         const fs::path& prediction_directory, const ImageReader& reader,
                                         const LabelScheme& labels) {
  return {truth_directory, prediction_directory, reader, labels.get_declared_targets(),
          labels.get_declared_ignore_label()};
}

Index find_max_voxel_count(const ImageReader& reader, std::span<const fs::path> files) {
  std::vector<Index> voxel_counts(files.size() + 1);
  parallel_for(std::ssize(files), [&](Index i) {
    try {
      voxel_counts[i] = compute_voxel_count(read_image_geometry(reader, files[i]).stored_grid.shape);
    } catch (const Error&) {
      voxel_counts[i] = 0;
    }
  });
  return std::ranges::max(voxel_counts);
}

EvaluationSummary evaluate_predictions(const Context& context, const Evaluation& evaluation,
                                       const std::function<void(const MaskPair&)>& on_mask_pair) {
  auto truth_files = find_masks(evaluation.truth_directory);
  EvaluationSummary summary{evaluation.targets};
  std::vector<std::string> names, problems;
  std::vector<fs::path> prediction_files;
  for (const auto& [name, file] : find_masks(evaluation.prediction_directory)) {
    auto truth_entry = truth_files.extract(name);
    if (truth_entry.empty()) {
      problems.push_back(fmt::format("{} has no ground-truth mask in {}", file.string(),
                                     evaluation.truth_directory.string()));
      continue;
    }
    names.push_back(name);
    prediction_files.push_back(file);
    summary.cases.push_back({truth_entry.mapped(), file});
  }
  for (const auto& [name, file] : truth_files) {
    if (!evaluation.allow_missing)
      problems.push_back(fmt::format("{} has no prediction (pass `allow_missing` to skip it)", name));
  }
  fail_if_any(problems,
              fmt::format("the cases in {} and {} do not match", evaluation.truth_directory.string(),
                          evaluation.prediction_directory.string()));
  require(!names.empty(), "{} contains no masks", evaluation.prediction_directory.string());

  ImageReader reader = evaluation.reader;
  reader.orientation.clear();  // overlap counts do not depend on the orientation
  const std::vector<NamedLabel> named_labels = make_named_labels(evaluation.targets);
  for_each_case(
      context, "Evaluating", names, 16 * find_max_voxel_count(reader, prediction_files), [&](Index i) {
        const ImageGeometry image_geometry = read_image_geometry(reader, prediction_files[i]);
        Mask prediction = read_mask(reader, prediction_files[i], image_geometry, nullptr, named_labels);
        const Mask truth =
            read_mask(reader, summary.cases[i].truth_file, image_geometry, nullptr, named_labels);
        if (on_mask_pair) on_mask_pair({i, names[i], prediction_files[i], image_geometry, truth, prediction});
        summary.cases[i].overlaps =
            count_overlap(truth.values, prediction.values, evaluation.targets, evaluation.ignore_label);
      });
  return summary;
}

void log_evaluation_summary(const Context& context, const EvaluationSummary& summary) {
  for (std::size_t t = 0; t < summary.targets.size(); ++t) {
    const double dice = summary.compute_dice(t);
    context.log("  {}: {}", summary.targets[t].name,
                std::isnan(dice) ? "absent" : fmt::format("Dice {:.4f}", dice));
  }
  context.log("Mean Dice over {} cases: {:.4f}", summary.cases.size(), summary.compute_mean_dice());
}

}  // namespace nnunet
