#include "dataset/phantom.h"

#include "base/random.h"
#include "base/statistics.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

// Fills a random ellipsoid with `label`: in the lower half along x for label 1, in the upper half for label
// 2.
void fill_ellipsoid(Mask& mask, Label label, Random& random) {
  std::array<double, 3> center{random.uniform(0.4, 0.6), random.uniform(0.4, 0.6), random.uniform(0.25, 0.3)};
  const std::array radius{random.uniform(0.25, 0.35), random.uniform(0.2, 0.3), random.uniform(0.15, 0.2)};
  if (label == 2) center[2] = 1 - center[2];
  const auto get_relative_offset = [&](int axis, Index i) {
    return ((static_cast<double>(i) + 0.5) / static_cast<double>(mask.shape[axis]) - center[axis]) /
           radius[axis];
  };
  for (Index z = 0; z < mask.shape[0]; ++z) {
    for (Index y = 0; y < mask.shape[1]; ++y) {
      for (Index x = 0; x < mask.shape[2]; ++x) {
        if (std::hypot(get_relative_offset(0, z), get_relative_offset(1, y), get_relative_offset(2, x)) < 1)
          mask.get_row(0, z, y)[x] = label;
      }
    }
  }
}

Json make_dataset_json(const PhantomOptions& options) {
  Json json{{"labels", {{"background", 0}, {"dim", 1}, {"bright", 2}}},
            {"numTraining", options.case_count},
            {"file_ending", options.file_extension}};
  for (int c = 0; c < options.channel_count; ++c)
    json["channel_names"][std::to_string(c)] = options.channel_name;
  if (options.use_regions) {
    json["labels"] = {{"background", 0}, {"both", {1, 2}}, {"bright", 2}};
    json["regions_class_order"] = {1, 2};
  }
  if (options.use_ignore_label) json["labels"]["ignore"] = 3;
  return json;
}

}  // namespace

Phantom make_phantom(const PhantomOptions& options, int index) {
  Random random{options.seed, static_cast<std::uint64_t>(index)};
  Grid grid{.origin = {-20, 10, 5}, .dimension_count = options.shape[0] == 1 ? 2 : 3};
  for (int axis = 3 - grid.dimension_count; axis < 3; ++axis) {
    const auto add_jitter = [&](double value) {
      return value * (1 + random.uniform(-options.relative_variation, options.relative_variation));
    };
    grid.shape[axis] = round_to_even(add_jitter(static_cast<double>(options.shape[axis])));
    grid.spacing[axis] = static_cast<float>(add_jitter(options.spacing[axis]));
  }
  Phantom phantom{{{grid}, Image(options.channel_count, grid.shape)}, Mask(1, grid.shape, 0)};
  fill_ellipsoid(phantom.mask, 1, random);
  fill_ellipsoid(phantom.mask, 2, random);
  for (Index i = 0; i < std::ssize(phantom.scan.image.values); ++i) {
    const double value =
        50 + 70 * phantom.mask.values[i % phantom.mask.get_voxel_count()] + random.uniform(-20, 20);
    phantom.scan.image.values[i] = static_cast<float>(std::round(value));
  }
  return phantom;
}

void write_phantom_dataset(const fs::path& directory, const PhantomOptions& options) {
  parallel_for(options.case_count + options.test_case_count, [&](Index i) {
    auto [scan, mask] = make_phantom(options, static_cast<int>(i));
    const std::string subset_suffix = i < options.case_count ? "Tr" : "Ts",
                      name = fmt::format("phantom_{:03}", i);
    for (int c = 0; c < options.channel_count; ++c) {
      // The intensities are integers, so they are written as a mask, which every format supports.
      Mask values(1, mask.shape,
                  Buffer<Label>(scan.image.get_channel(c).begin(), scan.image.get_channel(c).end()));
      write_mask(
          directory / ("images" + subset_suffix) / fmt::format("{}_{:04}{}", name, c, options.file_extension),
          std::move(values), scan.geometry);
      // A 3D TIFF stores its spacing in one sidecar per case, NAME.json, without a channel suffix.
      const fs::path spacing_file =
          directory / ("images" + subset_suffix) / fmt::format("{}_{:04}.json", name, c);
      if (fs::exists(spacing_file)) fs::rename(spacing_file, spacing_file.parent_path() / (name + ".json"));
    }
    for (Index z = 1; options.use_ignore_label && i < options.case_count && z < mask.shape[0]; z += 4) {
      std::fill(mask.get_row(0, z, 0), mask.get_row(0, z + 1, 0), 3);
    }
    write_mask(directory / ("labels" + subset_suffix) / (name + options.file_extension), std::move(mask),
               scan.geometry);
  });
  write_json(directory / "dataset.json", make_dataset_json(options));
}

}  // namespace nnunet
