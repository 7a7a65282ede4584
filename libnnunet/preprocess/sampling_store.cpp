#include "preprocess/sampling_store.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "formats/b2nd.h"
#include "formats/json.h"
#include "formats/npz.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

constexpr int kStoreVersion = 1;
constexpr Index kChunkLength = 32768, kBlockLength = 512;

Buffer<Index> read_integers(const fs::path& file, Index expected_count) {
  const Bytes bytes = read_file(file);
  Buffer<Index> values = with_error_context(
      file.filename().string(), [&] { return parse_npy(as_string_view(bytes)).to_buffer<Index>(); });
  require(std::ssize(values) == expected_count, "{} has {} values; expected {}", file.filename().string(),
          values.size(), expected_count);
  return values;
}

template <class T>
void write_integers(const fs::path& file, const std::vector<T>& values, std::vector<Index> shape = {}) {
  if (shape.empty()) shape = {std::ssize(values)};
  write_npy(file, {ElementType::from_type<T>(), std::move(shape), as_byte_view(values)});
}

// Accumulates the cases in the order of their rows.
class StoreWriter {
 public:
  void append_case(const SampledCase& sampled_case) {
    const auto [depth, height, width] = sampled_case.shape;
    shapes_.append_range(sampled_case.shape);
    first_locations_.push_back(location_count_);
    class_keys_ = Json::array();
    for (const auto& [target, voxels] : sampled_case.locations) {
      class_keys_.push_back(target.is_tuple ? Json(target.labels) : Json(target.labels[0]));
      if (voxels.empty()) continue;
      target_indices_.push_back(static_cast<std::uint16_t>(class_keys_.size() - 1));
      run_lengths_.push_back(static_cast<std::uint32_t>(voxels.size()));
      for (const auto& [z, y, x] : voxels) pending_indices_.push_back((z * height + y) * width + x);
      location_count_ += std::ssize(voxels);
    }
    first_runs_.push_back(std::ssize(run_lengths_));
    locations_.append(as_byte_view(pending_indices_));
    pending_indices_.clear();
  }

  void save(const fs::path& directory, std::span<const std::string> names) const {
    locations_.save(directory / "locations.b2nd");
    write_integers(directory / "indptr.npy", first_runs_);
    write_integers(directory / "class_id.npy", target_indices_);
    write_integers(directory / "count.npy", run_lengths_);
    write_integers(directory / "base.npy", first_locations_);
    write_integers(directory / "shape.npy", shapes_, {std::ssize(names), 3});
    write_json(directory / "meta.json",
               {{"version", kStoreVersion},
                {"identifiers", std::vector(names.begin(), names.end())},
                {"class_keys", class_keys_},
                {"num_coordinates", location_count_},
                {"chunk_size", kChunkLength},
                {"block_size", kBlockLength},
                {"sampling_parameters", {{"min_num_samples", 10'000}, {"min_percent_coverage", 0.01}}}});
  }

 private:
  B2ndVectorWriter locations_{ElementType::from_type<std::uint64_t>(), kChunkLength, kBlockLength};
  Index location_count_ = 0;
  Json class_keys_;
  std::vector<Index> first_runs_{0}, first_locations_, shapes_, pending_indices_;
  std::vector<std::uint16_t> target_indices_;
  std::vector<std::uint32_t> run_lengths_;
};

}  // namespace

SamplingStore::SamplingStore(fs::path directory) : directory_(std::move(directory)) {
  const Json metadata = read_json(directory_ / "meta.json");
  with_error_context(directory_.string(), [&] {
    require(get_json_field<int>(metadata, "version") == kStoreVersion, "\"version\" is {}; expected {}",
            metadata["version"].dump(), kStoreVersion);
    Index case_count = 0;
    for (const auto& name : get_json_field<std::vector<std::string>>(metadata, "identifiers"))
      rows_by_name_[name] = case_count++;
    for (const Json& key : get_json_member(metadata, "class_keys"))
      targets_.push_back({"", {key.begin(), key.end()}, key.is_array()});
    location_count_ = get_json_field<Index>(metadata, "num_coordinates");
    first_runs_ = read_integers(directory_ / "indptr.npy", case_count + 1);
    require(first_runs_[0] == 0 && std::ranges::is_sorted(first_runs_), "indptr.npy does not ascend from 0");
    target_indices_ = read_integers(directory_ / "class_id.npy", first_runs_.back());
    run_lengths_ = read_integers(directory_ / "count.npy", first_runs_.back());
    first_locations_ = read_integers(directory_ / "base.npy", case_count);
    shapes_ = read_integers(directory_ / "shape.npy", 3 * case_count);
  });
}

std::vector<ClassLocations> SamplingStore::read_locations(const std::string& name, const Shape& shape) const {
  return with_error_context(directory_.string(), [&] {
    const auto entry = rows_by_name_.find(name);
    require(entry != rows_by_name_.end() &&
                std::ranges::equal(shape, std::span(shapes_).subspan(3 * entry->second, 3)),
            "the store has no case {} of shape {}; run nnunet_extract_sampling_locations", name, shape);
    const Index row = entry->second, voxel_count = compute_voxel_count(shape);
    const B2ndReader reader(directory_ / "locations.b2nd");
    const Index stored_count = compute_element_count(reader.get_shape());
    std::vector<ClassLocations> locations;
    for (Index run = first_runs_[row], begin = first_locations_[row]; run < first_runs_[row + 1]; ++run) {
      const Index length = run_lengths_[run], target_index = target_indices_[run];
      require(begin >= 0 && length > 0 && length <= std::min(voxel_count, stored_count - begin) &&
                  target_index >= 0 && target_index < std::ssize(targets_),
              "run {} has class {} and {} locations from {}; the store has {} classes and {} locations", run,
              target_index, length, begin, targets_.size(), stored_count);
      auto& voxels = locations.emplace_back(ClassLocations{targets_[target_index]}).voxels;
      voxels.reserve(length);
      for (const Index index : reader.read<Index>(std::array{begin}, std::array{begin + length})) {
        if (index < 0 || index >= voxel_count)
          fail("case {} has the voxel index {}, outside its shape {}", name, index, shape);
        voxels.push_back(to_voxel_coordinates(index, shape));
      }
      begin += length;
    }
    return locations;
  });
}

void write_sampling_store(const Context& context, const fs::path& directory,
                          std::span<const std::string> names, Index bytes_per_case,
                          const std::function<SampledCase(Index)>& sample_case) {
  // Only one batch of cases has uncompressed locations at a time.
  const Index batch_size = Index{4} * context.thread_count;
  StoreWriter writer;
  Progress progress(context, "Sampling", std::ssize(names));
  for (Index begin = 0; begin < std::ssize(names); begin += batch_size) {
    std::vector<SampledCase> batch(std::min(batch_size, std::ssize(names) - begin));
    for_each_case(context.copy_without_progress(), "Sampling", names.subspan(begin, batch.size()),
                  bytes_per_case, [&](Index i) { batch[i] = sample_case(begin + i); });
    for (const SampledCase& sampled_case : batch) writer.append_case(sampled_case);
    progress.advance(std::ssize(batch));
  }
  const ScratchDirectory scratch_directory(directory.parent_path());
  writer.save(scratch_directory.get_path() / kSamplingStoreName, names);
  swap_directory(scratch_directory.get_path() / kSamplingStoreName, directory);
}

}  // namespace nnunet
