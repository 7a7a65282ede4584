#include "evaluate/postprocess.h"

#include <fmt/ranges.h>

#include <set>

#include "dataset/cases.h"
#include "evaluate/result_files.h"
#include "formats/pickle.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

constexpr std::string_view kFunctionName = "remove_all_but_largest_component_from_segmentation";
constexpr const char* kProducer = "determine_postprocessing";
constexpr Index kMaxNoiseVoxelCount = 3;  // components up to this size are treated as annotation noise
constexpr const char* kLabelsArgumentKey = "labels_or_regions";

Json make_labels_argument(const PostprocessingStep& step) {
  return step.is_whole_foreground || step.target.is_tuple ? Json(step.target.labels)
                                                          : Json(step.target.labels[0]);
}

void collect_labels(const Json& value, std::vector<int>& labels) {
  require(value.is_array() || (value.is_number_integer() && value > 0 && value < INT16_MAX),
          "\"{}\" contains {}; expected a foreground label from 1 to {}", kLabelsArgumentKey, value.dump(),
          INT16_MAX - 1);
  if (value.is_number()) return labels.push_back(value);
  for (const Json& element : value) collect_labels(element, labels);
}

// nnU-Net 2.9 writes only the JSON file, so a pickle beside a newer one is from an earlier run.
bool is_superseded(const fs::path& pickle_file, const fs::path& json_file) {
  return pickle_file.filename() == "postprocessing.pkl" && fs::exists(json_file) &&
         (!fs::exists(pickle_file) || fs::last_write_time(json_file) > fs::last_write_time(pickle_file));
}

// Returns the names of the functions, and their keyword arguments.
std::pair<std::vector<std::string>, Json> parse_step_lists(std::string_view bytes, bool is_json) {
  if (is_json) {
    const Json json = parse_json(bytes);
    return {get_json_field<std::vector<std::string>>(json, "postprocessing_fns"),
            get_json_member(json, "postprocessing_kwargs")};
  }
  const Pickle pickle(bytes);
  std::vector<std::string> function_names;
  for (const PickleValue* function : pickle.get_root().get_item(0).items)
    function_names.push_back(function->text);
  return {function_names, pickle.get_root().get_item(1).to_json()};
}

// True if no target has a lower Dice in `summary` than in `baseline`.
bool preserves_all_dice(const EvaluationSummary& summary, const EvaluationSummary& baseline,
                        std::size_t target_count) {
  for (std::size_t t = 0; t < target_count; ++t) {
    if (summary.compute_dice(t) < baseline.compute_dice(t)) return false;
  }
  return true;
}

Json get_mean_metrics_json(const EvaluationSummary& summary) {
  const Json json = summary.to_json();
  return {{"foreground_mean", json["foreground_mean"]}, {"mean", json["mean"]}};
}

// Returns the end of the longest range of `targets` from `begin` that share no label with any other target.
// Steps on such targets cannot affect another's Dice, so one evaluation pass tests them all. The range has at
// least one target.
std::size_t find_disjoint_targets_end(std::span<const Target> targets, std::size_t begin) {
  const auto is_disjoint = [&](const Target& target) {
    return std::ranges::none_of(targets, [&](const Target& other) {
      return &other != &target &&
             std::ranges::find_first_of(target.labels, other.labels) != target.labels.end();
    });
  };
  return std::max<std::size_t>(
      begin + 1, std::ranges::find_if_not(targets.subspan(begin), is_disjoint) - targets.begin());
}

struct MaskFiles {
  std::vector<std::string> names;
  std::vector<fs::path> paths;

  explicit MaskFiles(const fs::path& directory) {
    for (const auto& [name, file] : find_masks(directory)) {
      names.push_back(name);
      paths.push_back(file);
    }
    require(!names.empty(), "{} contains no masks", directory.string());
  }

  Index estimate_memory_bytes(const ImageReader& reader) const {
    return 10 * find_max_voxel_count(reader, paths);
  }
};

FileWriter postprocess_file(const ImageReader& reader, const fs::path& file, const Postprocessing& steps) {
  const ImageGeometry geometry = read_image_geometry(reader, file);
  Mask mask = read_mask(reader, file, geometry);
  postprocess_mask(mask, steps);
  return [name = file.filename(), mask = std::move(mask), geometry](const fs::path& directory) mutable {
    write_mask(directory / name, std::move(mask), geometry);
  };
}

// Version 0.1.0 and nnU-Net write no output record. If their postprocessing.json exists, this registers it
// and the other postprocessing outputs in the record, so that they can be replaced.
void adopt_unrecorded_postprocessing(OutputDirectory& directory) {
  const fs::path file = directory.get_path() / "postprocessing.json";
  if (directory.get_record().has_history("postprocessing.json") || !fs::is_regular_file(file) ||
      !as_string_view(read_file(file)).contains("\"postprocessing_kwargs\""))
    return;
  std::vector<std::string> files{"postprocessing.json", "postprocessing.pkl", "postprocessed/summary.json"};
  for (const auto& [name, mask] : find_masks(directory.get_path()))
    files.append_range(list_mask_files("postprocessed/" + mask.filename().string(), Grid()));
  for (const std::string& name : files)
    directory.get_record().import_legacy_entry({.file = name, .producer = kProducer},
                                               fs::last_write_time(file));
}

}  // namespace

Postprocessing read_postprocessing(const fs::path& requested_file, const LabelScheme& labels) {
  const fs::path json_file = fs::path(requested_file).replace_extension(".json");
  const fs::path& file = is_superseded(requested_file, json_file) ? json_file : requested_file;
  const Bytes bytes = read_file(file);
  return with_error_context(file.string(), [&] {
    const auto [function_names, all_arguments] =
        parse_step_lists(as_string_view(bytes), file.extension() == ".json");
    require(all_arguments.is_array() && all_arguments.size() == function_names.size(),
            "there are {} functions, but {} sets of arguments", function_names.size(), all_arguments.size());
    Postprocessing steps;
    for (const std::string& function_name : function_names) {
      require(function_name.ends_with(kFunctionName),
              "the postprocessing function {:?} is not supported; expected {}", function_name, kFunctionName);
      const Json& arguments = all_arguments[steps.size()];
      require(get_json_field(arguments, "background_label", 0) == 0,
              "\"background_label\" {} is not supported; expected 0",
              get_json_field(arguments, "background_label", 0));
      Target& target = steps.emplace_back().target;
      collect_labels(get_json_member(arguments, kLabelsArgumentKey), target.labels);
      target.is_tuple = arguments[kLabelsArgumentKey].is_array();
      for (const int label : target.labels)
        require(std::ranges::contains(labels.declared_values, label),
                "the postprocessing is for another dataset: label {} is not among the declared labels {}",
                label, labels.declared_values);
    }
    return steps;
  });
}

void write_postprocessing(const fs::path& file, const Postprocessing& steps) {
  PickleWriter pickle;
  pickle.write_mark().open_list();
  for (std::size_t i = 0; i < steps.size(); ++i)
    pickle.write_global("nnunetv2.postprocessing.remove_connected_components", kFunctionName);
  pickle.close_list().open_list();
  for (const PostprocessingStep& step : steps) {
    pickle.open_dict().write_value(kLabelsArgumentKey);
    if (step.target.is_tuple) {
      pickle.write_tuple(step.target.labels);
    } else {
      pickle.write_value(make_labels_argument(step));
    }
    pickle.close_dict();
  }
  write_file(file, pickle.close_list().close_tuple().finish());
}

void postprocess_mask(Mask& mask, std::span<const PostprocessingStep> steps, Connectivity connectivity) {
  for (const PostprocessingStep& step : steps) {
    const ConnectedComponents components = find_connected_components(mask, step.target.labels, connectivity);
    const Index max_component_size =
        components.voxel_counts.empty() ? 0 : std::ranges::max(components.voxel_counts);
    for (const auto& run : components.runs) {
      if (components.voxel_counts[run.component_index] < max_component_size)
        std::ranges::fill(ConnectedComponents::get_run_voxels(run, mask), 0);
    }
  }
}

void postprocess_directory(const Context& context, const ImageReader& reader, const fs::path& input_directory,
                           const fs::path& output_directory, const Postprocessing& steps, bool overwrite) {
  const MaskFiles masks(input_directory);
  check_paths_differ(input_directory, output_directory);
  check_directory_name(output_directory);
  OutputDirectory directory(output_directory, {"apply_postprocessing", overwrite, masks.paths});
  std::vector<std::string> files;
  for (const fs::path& path : masks.paths) files.push_back(path.filename());
  directory.check_writable(files);
  write_items(context, "Postprocessing", directory, masks.names, masks.estimate_memory_bytes(reader),
              [&](Index i) { return postprocess_file(reader, masks.paths[i], steps); });
}

Postprocessing keep_steps_that_preserve_truth(const Context& context, const ImageReader& reader,
                                              const fs::path& truth_directory, Postprocessing steps) {
  if (steps.empty()) return steps;
  const MaskFiles masks(truth_directory);
  std::vector<std::atomic<int>> multifocal_counts(steps.size());
  for_each_case(
      context, "Counting components", masks.names, masks.estimate_memory_bytes(reader), [&](Index i) {
        const Mask mask = read_mask(reader, masks.paths[i], read_image_geometry(reader, masks.paths[i]));
        for (std::size_t step_index = 0; step_index < steps.size(); ++step_index) {
          const std::vector<Index> sizes =
              find_connected_components(mask, steps[step_index].target.labels).voxel_counts;
          if (std::ranges::count_if(sizes, [](Index size) { return size > kMaxNoiseVoxelCount; }) > 1)
            ++multifocal_counts[step_index];
        }
      });
  Postprocessing kept_steps;
  for (std::size_t step_index = 0; step_index < steps.size(); ++step_index) {
    if (multifocal_counts[step_index] == 0) {
      kept_steps.push_back(steps[step_index]);
    } else {
      context.log(
          "The labels {} have several components in {} true masks, so prediction will keep all of theirs",
          steps[step_index].target.labels, multifocal_counts[step_index].load());
    }
  }
  return kept_steps;
}

EvaluationSummary determine_postprocessing(const Context& context, const Evaluation& evaluation,
                                           bool should_keep_masks, bool overwrite) {
  const MaskFiles masks(evaluation.prediction_directory);
  OutputPolicy policy{kProducer, overwrite, masks.paths};
  policy.inputs.append_range(MaskFiles(evaluation.truth_directory).paths);
  OutputDirectory directory(evaluation.prediction_directory, policy);
  adopt_unrecorded_postprocessing(directory);
  std::vector<std::string> files{"postprocessing.json", "postprocessing.pkl"};
  if (should_keep_masks) {
    files.emplace_back("postprocessed/summary.json");
    for (const fs::path& path : masks.paths) files.push_back("postprocessed" / path.filename());
  }
  directory.check_writable(files);

  const std::span<const Target> targets = evaluation.targets;
  const auto evaluate_steps = [&](const Postprocessing& steps) {
    return evaluate_predictions(context, evaluation,
                                [&](const MaskPair& pair) { postprocess_mask(pair.prediction, steps); });
  };
  const EvaluationSummary original_summary = evaluate_steps({});

  std::set<int> foreground_labels;
  for (const Target& target : targets) foreground_labels.insert(target.labels.begin(), target.labels.end());
  foreground_labels.erase(0);
  Postprocessing steps{{{.labels = {foreground_labels.begin(), foreground_labels.end()}}, true}};
  EvaluationSummary best_summary = evaluate_steps(steps);
  const bool improves_dice = best_summary.compute_mean_dice() > original_summary.compute_mean_dice() &&
                             preserves_all_dice(best_summary, original_summary, targets.size());
  if (!improves_dice) std::tie(steps, best_summary) = std::pair(Postprocessing(), original_summary);

  for (std::size_t begin = 0, end = 0; targets.size() > 1 && begin < targets.size(); begin = end) {
    end = find_disjoint_targets_end(targets, begin);
    Postprocessing trial_steps = steps;
    for (std::size_t t = begin; t < end; ++t) trial_steps.push_back({targets[t]});
    const EvaluationSummary trial_summary = evaluate_steps(trial_steps);
    const std::size_t previous_step_count = steps.size();
    for (std::size_t t = begin; t < end; ++t) {
      if (trial_summary.compute_dice(t) > best_summary.compute_dice(t) &&
          (end - begin > 1 || preserves_all_dice(trial_summary, best_summary, targets.size())))
        steps.push_back({targets[t]});
    }
    if (steps.size() > previous_step_count)
      best_summary = steps.size() == trial_steps.size() ? trial_summary : evaluate_steps(steps);
  }

  const ScratchDirectory staging_directory(directory.get_path());
  if (!fs::exists(directory.get_path() / "summary.json") || directory.owns_file("summary.json"))
    write_json(staging_directory.get_path() / "summary.json", original_summary.to_json());
  if (should_keep_masks) {
    for_each_case(context, "Postprocessing", masks.names, masks.estimate_memory_bytes(evaluation.reader),
                  [&](Index i) {
                    postprocess_file(evaluation.reader, masks.paths[i],
                                     steps)(staging_directory.get_path() / "postprocessed");
                  });
    write_staged_summary(best_summary, staging_directory.get_path() / "postprocessed",
                         directory.get_path() / "postprocessed");
  }
  Json record{{"input_folder", get_mean_metrics_json(original_summary)},
              {"postprocessed", get_mean_metrics_json(best_summary)},
              {"postprocessing_fns", Json::array()},
              {"postprocessing_kwargs", Json::array()}};
  for (const PostprocessingStep& step : steps) {
    record["postprocessing_fns"].push_back(kFunctionName);
    record["postprocessing_kwargs"].push_back({{kLabelsArgumentKey, make_labels_argument(step)}});
    context.log("Keeping only the largest component of {}",
                step.is_whole_foreground ? "the foreground" : step.target.name);
  }
  write_json(staging_directory.get_path() / "postprocessing.json", record);
  write_postprocessing(staging_directory.get_path() / "postprocessing.pkl", steps);
  directory.commit("", staging_directory.get_path());
  context.log("Mean Dice {:.4f} before postprocessing, {:.4f} after", original_summary.compute_mean_dice(),
              best_summary.compute_mean_dice());
  return best_summary;
}

}  // namespace nnunet
