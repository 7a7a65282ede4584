#include "report/overlay.h"

#include <fmt/ranges.h>

#include <numeric>

#include "dataset/cases.h"
#include "evaluate/evaluate.h"
#include "outputs/output_directory.h"
#include "preprocess/store.h"
#include "report/canvas.h"

namespace nnunet {
namespace {

// Returns one RGB component in [0, 1]. Consecutive labels get hues a golden angle apart, to keep them
// distinct.
double compute_label_color(Label label, int component) {
  return 0.5 + 0.5 * std::cos(2.39996 * (label - 1) - 2.0944 * component);
}

void write_overlay(const fs::path& file, const Image& image, const Mask& mask,
                   const OverlayOptions& options) {
  const Index z = find_max_foreground_slice(mask), slice_voxel_count = mask.shape[1] * mask.shape[2];
  render_overlay(std::span(image.get_row(options.channel_index, z, 0), slice_voxel_count),
                 std::array{std::span(mask.get_row(0, z, 0), slice_voxel_count)}, mask.shape[1],
                 options.overlay_intensity)
      .save(file);
}

// `read_case(i)` returns the image and the mask of the case `case_names[i]`.
void plot_cases(const Context& context, const OverlayOptions& options, std::vector<fs::path> input_files,
                std::span<const std::string> case_names, Index bytes_per_case,
                const std::function<std::pair<Image, Mask>(Index)>& read_case) {
  check_directory_name(options.output_directory);
  OutputDirectory output(options.output_directory,
                         {"plot_overlay_pngs", options.overwrite, std::move(input_files)});
  std::vector<std::string> files;
  for (const std::string& name : case_names) files.push_back(name + ".png");
  output.check_writable(files);
  write_items(context, "Plotting", output, case_names, bytes_per_case, [&](Index i) -> FileWriter {
    return [&, i, image_and_mask = read_case(i)](const fs::path& staging_directory) {
      write_overlay(staging_directory / files[i], image_and_mask.first, image_and_mask.second, options);
    };
  });
}

}  // namespace

Index find_max_foreground_slice(const Mask& mask) {
  std::map<Label, std::vector<double>> slice_counts_by_label;
  for (Index z = 0; z < mask.shape[0]; ++z) {
    for_each_run(std::span(mask.get_row(0, z, 0), mask.get_row(0, z + 1, 0)),
                 [&](Label label, Index begin, Index end) {
                   if (label > 0)
                     slice_counts_by_label.try_emplace(label, mask.shape[0]).first->second[z] +=
                         static_cast<double>(end - begin);
                 });
  }
  std::vector<double> slice_scores(mask.shape[0]);
  for (const auto& [label, slice_counts] : slice_counts_by_label) {
    const double total_count = std::reduce(slice_counts.begin(), slice_counts.end());
    for (Index z = 0; z < mask.shape[0]; ++z) slice_scores[z] += slice_counts[z] / total_count;
  }
  return slice_counts_by_label.empty() ? mask.shape[0] / 2
                                       : std::ranges::max_element(slice_scores) - slice_scores.begin();
}

Canvas render_overlay(std::span<const float> values, std::span<const std::span<const Label>> masks,
                      Index height, double opacity, Index zoom) {
  const Index width = std::ssize(values) / height;
  const auto [min_value, max_value] = std::ranges::minmax(values);
  Canvas canvas(zoom * height, zoom * width * std::ssize(masks), {});
  for (Index panel = 0; panel < std::ssize(masks); ++panel) {
    for (Index i = 0; i < height * width; ++i) {
      const double gray = (values[i] - min_value) / std::max<double>(max_value - min_value, 1e-30);
      const Label label = masks[panel][i];
      Color color{};
      for (int c = 0; c < 3; ++c)
        color[c] = static_cast<std::uint8_t>(
            255 * (label > 0 ? std::lerp(gray, compute_label_color(label, c), opacity) : gray));
      canvas.fill_rectangle(i / width * zoom, (panel * width + i % width) * zoom, zoom, zoom, color);
    }
  }
  return canvas;
}

void plot_overlays(const Context& context, const Workspace& workspace, const std::string& dataset_name,
                   const OverlayOptions& options) {
  const fs::path dataset_directory =
      (options.use_raw ? workspace.raw_directory : workspace.preprocessed_directory) / dataset_name;
  const auto description = DatasetDescription::read(dataset_directory / "dataset.json");
  require(options.channel_index >= 0 && options.channel_index < description.get_channel_count(),
          "`channel_index` is {}; expected 0 to {}", options.channel_index,
          description.get_channel_count() - 1);
  require(options.overlay_intensity >= 0 && options.overlay_intensity <= 1,
          "`overlay_intensity` is {}; expected 0 to 1", options.overlay_intensity);
  const Index bytes_per_voxel = 12 * description.get_channel_count() + 4;
  if (options.use_raw) {
    const std::vector<CaseFiles> cases = find_training_cases(dataset_directory, description);
    const ImageReader reader = description.get_reader();
    std::vector<fs::path> mask_files(cases.size());
    std::ranges::transform(cases, mask_files.begin(), &CaseFiles::label_file);
    check_paths_differ(mask_files[0].parent_path(), options.output_directory);
    std::vector<fs::path> input_files;
    for (const CaseFiles& files : cases) input_files.append_range(list_case_files(files));
    plot_cases(context, options, input_files, get_case_names(cases),
               bytes_per_voxel * find_max_voxel_count(reader, mask_files), [&](Index i) {
                 Scan scan =
                     read_scan(context, reader, cases[i].image_files, description.get_channel_count());
                 return std::pair(std::move(scan.image),
                                  read_labels(reader, mask_files[i], scan.geometry, description.labels));
               });
    return;
  }
  const Plans plans = Plans::find(dataset_directory, options.plans_name);
  const std::string default_configuration = plans.has_configuration("3d_fullres") ? "3d_fullres" : "2d";
  const CaseStore store(
      dataset_directory /
      plans.get_configuration(options.configuration.empty() ? default_configuration : options.configuration)
          .data_identifier);
  const std::vector<std::string> case_names = store.list_case_names();
  Index max_voxel_count = 0;
  for (const std::string& name : case_names)
    max_voxel_count = std::max(max_voxel_count, compute_voxel_count(store.read_shape(name)));
  plot_cases(context, options, {}, case_names, bytes_per_voxel * max_voxel_count, [&](Index i) {
    Image image = store.read_image(case_names[i]);
    Mask mask = store.read_mask(case_names[i]);
    require(image.channel_count == description.get_channel_count() && image.shape == mask.shape,
            "the preprocessed image has {} channels and shape {}; expected {} channels (dataset.json) and "
            "the mask's shape {}; preprocess the dataset again",
            image.channel_count, image.shape, description.get_channel_count(), mask.shape);
    return std::pair(std::move(image), std::move(mask));
  });
}

}  // namespace nnunet
