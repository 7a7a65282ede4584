#include "evaluate/ensemble.h"

#include <fmt/ranges.h>
#include "base/vectorize.h"

#include "dataset/identity.h"
#include "evaluate/result_files.h"
#include "formats/b2nd.h"
#include "formats/npz.h"
#include "formats/zip.h"
#include "planning/shareable.h"
#include "preprocess/properties.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

constexpr const char* kProbabilitiesKey = "probabilities";

struct MemberFiles {
  Plans plans;
  std::map<std::string, fs::path> files;

  CaseGeometry get_case_geometry(const std::string& name) const {
    return read_case_geometry(find_properties_file(files.at(name).parent_path(), name), plans.transpose);
  }
};

// A case may have both a .npz file and a .b2nd file from nnU-Net 2.9's streaming predictor.
bool is_newest_probability_file(const fs::path& file) {
  const bool is_npz = file.extension() == ".npz";
  if (!is_npz && file.extension() != ".b2nd") return false;
  const fs::path other_file = fs::path(file).replace_extension(is_npz ? ".b2nd" : ".npz");
  return !fs::exists(other_file) ||
         std::pair(fs::last_write_time(file), is_npz) > std::pair(fs::last_write_time(other_file), !is_npz);
}

MemberFiles open_ensemble_member(const EnsembleMember& member, const DatasetDescription& first_dataset) {
  const LabelScheme labels = DatasetDescription::read(member.metadata_directory / "dataset.json").labels;
  require(
      describe_labels(labels) == describe_labels(first_dataset.labels),
      "the label definitions in {} differ from the first model's (names {}, values {}; expected names {}, "
      "values {})",
      (member.metadata_directory / "dataset.json").string(), labels.names, labels.declared_values,
      first_dataset.labels.names, first_dataset.labels.declared_values);
  MemberFiles member_files{Plans::read(member.metadata_directory / "plans.json")};
  for (const fs::path& directory : member.probability_directories) {
    const std::size_t previous_file_count = member_files.files.size();
    for (const fs::path file : list_directory(directory)) {
      if (!is_newest_probability_file(directory / file)) continue;
      require(member_files.files.emplace(file.stem().string(), directory / file).second,
              "more than one fold of {} predicts {}", member.metadata_directory.string(), file.string());
    }
    require(member_files.files.size() > previous_file_count,
            "{} contains no probabilities (.npz or .b2nd files); predict with `save_probabilities`, or "
            "validate with "
            "`validate_only` and `save_validation_probabilities`",
            directory.string());
  }
  return member_files;
}

// Reads one model's probabilities for a case, in the axis order of `target`. If the model's reader oriented
// the scan differently or the file is a .b2nd, a whole channel is read when `begin` is 0, and later calls for
// that channel are served from `buffer_`.
class ProbabilityReader {
 public:
  ProbabilityReader(const MemberFiles& member_files, const std::string& name, const ImageGeometry& target,
                    const LabelScheme& labels)
      : file_(member_files.files.at(name).string()),
        source_geometry_(member_files.get_case_geometry(name).image_geometry) {
    const std::vector<Index>& shape = file_.ends_with(".b2nd")
                                          ? b2nd_reader_.emplace(file_).get_shape()
                                          : with_error_context(file_, [&] {
                                              return &npz_reader_.emplace(file_, kProbabilitiesKey);
                                            })->get_shape();
    require(shape == get_probability_shape(labels, source_geometry_),
            "{}: the probabilities have shape {}; expected {} for this case and its labels", file_, shape,
            get_probability_shape(labels, source_geometry_));
    if (source_geometry_.stored_grid.has_position && target.stored_grid.has_position)
      order_ = compute_reorientation(source_geometry_.get_grid(), target.get_grid());
    const Grid reoriented_grid = reorder_axes(source_geometry_.get_grid(), order_);
    require(reoriented_grid.shape == target.get_grid().shape &&
                compute_grid_distance(reoriented_grid, target.get_grid()).max_voxels < 0.5,
            "{}: the image grid (shape {}) differs from the first model's (shape {}); expected equal shapes "
            "and a displacement below 0.5 voxels",
            file_, reoriented_grid.shape, target.get_grid().shape);
  }

  bool can_seek() const { return order_ == AxisOrder() && npz_reader_ && npz_reader_->can_seek(); }

  std::span<const float> read_values(Index channel, Index begin, Index count) {
    const bool needs_whole_channel = order_ != AxisOrder() || b2nd_reader_;
    if (needs_whole_channel && begin > 0) return std::span(buffer_.values).subspan(begin, count);
    buffer_.channel_count = 1;
    buffer_.shape = needs_whole_channel ? source_geometry_.get_grid().shape : Shape{1, 1, count};
    if (b2nd_reader_) read_streamed_channel(*b2nd_reader_, channel);
    if (npz_reader_) {
      buffer_.values.resize(buffer_.get_voxel_count());
      with_error_context(file_, [&, &reader = *npz_reader_] {
        reader.read(channel * compute_voxel_count(source_geometry_.stored_grid.shape) + begin,
                    buffer_.values);
      });
    }
    buffer_ = reorder_axes(std::move(buffer_), order_);
    return std::span(buffer_.values).first(count);
  }

 private:
  void read_streamed_channel(const B2ndReader& reader, Index channel) {
    const ElementType type = reader.get_element_type();
    const bool is_quantized = type == ElementType::from_type<std::uint16_t>();
    require(is_quantized || type.kind == 'f',
            "{}: the probabilities have dtype {}; expected uint16 or float32", file_, type.get_numpy_name());
    const auto [depth, height, width] = buffer_.shape;
    buffer_.values =
        reader.read<float>(std::array<Index, 4>{channel}, std::array{channel + 1, depth, height, width});
    if (!is_quantized) return;
    for (float& value : buffer_.values) value /= UINT16_MAX;
  }

  std::string file_;
  ImageGeometry source_geometry_;
  std::optional<NpzReader> npz_reader_;  // exactly one of the two readers is set
  std::optional<B2ndReader> b2nd_reader_;
  AxisOrder order_;
  Image buffer_;
};

NNUNET_VECTORIZED void average_probabilities(std::span<const std::span<const float>> member_values,
                                             Buffer<float>& mean) {
  mean.assign(member_values[0].begin(), member_values[0].end());
  for (const auto& values : member_values.subspan(1)) {
    for (std::size_t i = 0; i < values.size(); ++i) mean[i] += values[i];
  }
  for (float& value : mean) value /= static_cast<float>(member_values.size());
}

NNUNET_VECTORIZED void update_selections(LabelRule rule, int channel, std::span<const float> scores,
                                         float* __restrict thresholds, Label* __restrict selections) {
  for (std::size_t i = 0; i < scores.size(); ++i)
    rule.update_selection(channel, scores[i], thresholds[i], selections[i]);
}

// Averages the probabilities and converts them to labels one channel at a time, so that memory use is
// independent of the class count. If all readers can seek and `mean_file` is null, all channels of one
// cache-sized chunk of voxels are processed before the next chunk.
Mask compute_ensemble_mask(const Context& context, std::span<ProbabilityReader> readers,
                           const LabelScheme& labels, const Shape& shape, NpzWriter* mean_file) {
  constexpr Index kChunkVoxelCount = 1 << 15;
  const LabelRule rule{.has_regions = labels.has_regions(), .region_threshold = 0.5F};
  Mask mask(1, shape, 0);
  const Index block_voxel_count =
      mean_file == nullptr && std::ranges::all_of(readers, &ProbabilityReader::can_seek)
          ? kChunkVoxelCount
          : mask.get_voxel_count();
  Buffer<float> thresholds, mean;
  std::vector<std::span<const float>> member_values(readers.size());
  for (Index block_begin = 0; block_begin < mask.get_voxel_count(); block_begin += block_voxel_count) {
    const Index block_end = std::min(block_begin + block_voxel_count, mask.get_voxel_count());
    thresholds.assign(block_end - block_begin, rule.get_initial_threshold());
    for (int c = 0; c < labels.get_output_channel_count(); ++c) {
      for (Index begin = block_begin; begin < block_end; begin += kChunkVoxelCount) {
        context.check_cancelled();
        parallel_for(std::ssize(readers), [&](Index i) {
          member_values[i] = readers[i].read_values(c, begin, std::min(kChunkVoxelCount, block_end - begin));
        });
        average_probabilities(member_values, mean);
        update_selections(rule, c, mean, &thresholds[begin - block_begin], &mask.values[begin]);
        if (mean_file != nullptr) mean_file->append(mean);
      }
    }
  }
  if (labels.has_regions()) {
    for (Label& value : mask.values) value = labels.get_label(value);
  }
  return mask;
}

}  // namespace

std::vector<Index> get_probability_shape(const LabelScheme& labels, const ImageGeometry& image_geometry) {
  const Shape shape = image_geometry.get_grid().shape;
  return {labels.get_output_channel_count(), shape[0], shape[1], shape[2]};
}

void ensemble_predictions(const Context& context, std::span<const EnsembleMember> members,
                          const fs::path& output_directory, bool save_probabilities, bool overwrite) {
  const auto description = DatasetDescription::read(members[0].metadata_directory / "dataset.json");
  std::vector<MemberFiles> all_member_files;
  std::map<std::string, std::size_t> member_counts_by_case;
  for (const EnsembleMember& member : members) {
    check_paths_differ(member.probability_directories[0], output_directory);
    all_member_files.push_back(open_ensemble_member(member, description));
    for (const auto& [name, file] : all_member_files.back().files) ++member_counts_by_case[name];
  }
  std::vector<std::string> names, incomplete_names;
  for (const auto& [name, count] : member_counts_by_case)
    (count == members.size() ? names : incomplete_names).push_back(name);
  fail_if_any(incomplete_names, "at least one model has no probabilities for these cases");
  OutputPolicy policy{"ensemble", overwrite};
  for (const EnsembleMember& member : members) {
    for (const fs::path& directory : member.probability_directories) {
      for (const std::string& name : list_directory(directory)) policy.inputs.push_back(directory / name);
    }
  }
  Index max_voxel_count = 0;
  std::vector<std::string> files;
  for (const std::string& name : names) {
    const CaseGeometry geometry = all_member_files[0].get_case_geometry(name);
    max_voxel_count = std::max(max_voxel_count, compute_voxel_count(geometry.get_uncropped_shape()));
    files.append_range(
        list_mask_files(name + description.file_extension, geometry.image_geometry.stored_grid));
    if (save_probabilities) files.insert(files.end(), {name + ".npz", name + ".pkl"});
  }
  check_directory_name(output_directory);
  OutputDirectory directory(output_directory, policy);
  directory.check_writable(files);
  directory.write("/descriptions", [&](const fs::path& staging_directory) {
    write_json(staging_directory / "dataset.json", make_shareable_dataset_json(description.json));
    write_json(staging_directory / "plans.json", all_member_files[0].plans.json);
  });

  const LabelScheme& labels = description.labels;
  write_items(context, "Ensembling", directory, names,
              max_voxel_count * (6 + 4 * std::ssize(all_member_files)), [&](Index i) -> FileWriter {
                const CaseGeometry geometry = all_member_files[0].get_case_geometry(names[i]);
                const auto readers = std::make_shared<std::vector<ProbabilityReader>>();
                readers->reserve(all_member_files.size());
                for (const MemberFiles& member_files : all_member_files)
                  readers->emplace_back(member_files, names[i], geometry.image_geometry, labels);
                return [&, i, geometry, readers](const fs::path& staging_directory) {
                  std::optional<NpzWriter> mean_file;
                  if (save_probabilities)
                    mean_file.emplace(staging_directory / (names[i] + ".npz"), kProbabilitiesKey,
                                      get_probability_shape(labels, geometry.image_geometry));
                  Mask mask = compute_ensemble_mask(context, *readers, labels,
                                                    geometry.image_geometry.get_grid().shape,
                                                    mean_file ? &*mean_file : nullptr);
                  if (mean_file) {
                    write_properties(staging_directory / (names[i] + ".pkl"),
                                     all_member_files[0].plans.reader, geometry);
                    mean_file->commit();
                  }
                  write_labels(staging_directory / (names[i] + description.file_extension), std::move(mask),
                               geometry.image_geometry, labels);
                };
              });
}

}  // namespace nnunet
