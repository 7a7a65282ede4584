#include "augment/training_set.h"

#include <fmt/ranges.h>

namespace nnunet {

TrainingSet::TrainingSet(CaseStore store, std::vector<std::string> names, Index channel_count,
                         const LabelScheme& label_scheme, fs::path previous_stage_directory,
                         Index cache_bytes)
    : store_(std::move(store)),
      names_(std::move(names)),
      channel_count_(channel_count),
      label_count_(static_cast<int>(label_scheme.declared_values.size())),
      previous_stage_directory_(std::move(previous_stage_directory)),
      remaining_cache_bytes_(cache_bytes),
      entries_(names_.size()) {}

std::shared_ptr<const CaseData> TrainingSet::read_case(Index i, const Shape& shape,
                                                       const std::optional<Box>& box) const {
  const Stopwatch stopwatch;
  CaseData data{
      store_.read_image(names_[i], box), store_.read_mask(names_[i], box), {}, box ? box->begin : Shape{}};
  if (!previous_stage_directory_.empty())
    data.previous_stage_mask = read_previous_stage_mask(previous_stage_directory_, names_[i], shape, box);
  reading_seconds_ += stopwatch.get_elapsed_seconds();
  std::optional<Label> undeclared_label;
  for_each_run(data.mask.values, [&](Label label, Index, Index) {
    if (label < kOutsideLabel || label >= label_count_) undeclared_label = label;
  });
  require(data.image.channel_count == channel_count_,
          "preprocessed case {} has {} channels, but dataset.json declares {}; run nnunet_preprocess again",
          names_[i], data.image.channel_count, channel_count_);
  require(data.mask.shape == data.image.shape,
          "preprocessed case {} has mask shape {} but image shape {}; run nnunet_preprocess again", names_[i],
          data.mask.shape, data.image.shape);
  if (undeclared_label) {
    fail("preprocessed case {} has label {}, but dataset.json allows 0 to {}; run nnunet_preprocess again",
         names_[i], *undeclared_label, label_count_ - 1);
  }
  return std::make_shared<const CaseData>(std::move(data));
}

const TrainingSet::Entry& TrainingSet::load_entry(Index i) const {
  Entry& entry = entries_[i];
  const std::scoped_lock lock(entry.mutex);
  if (entry.is_loaded) return entry;
  entry.sampling_info = {store_.read_shape(names_[i])};
  std::vector<ClassLocations> all_locations = read_class_locations(store_.get_properties_file(names_[i]));
  if (all_locations.empty()) {
    if (!sampling_store_)
      fail("{} has no \"class_locations\", and {} is missing; run nnunet_extract_sampling_locations",
           store_.get_properties_file(names_[i]).string(), store_.get_sampling_directory().string());
    all_locations = sampling_store_->read_locations(names_[i], entry.sampling_info.shape);
  }
  for (ClassLocations& locations : all_locations) {
    if (locations.voxels.empty()) continue;
    (locations.is_annotated() ? entry.sampling_info.annotated_locations
                              : entry.sampling_info.foreground_locations.emplace_back()) =
        std::move(locations);
  }
  const Index case_bytes = compute_voxel_count(entry.sampling_info.shape) *
                           (4 * channel_count_ + (previous_stage_directory_.empty() ? 2 : 4));
  if (remaining_cache_bytes_.fetch_sub(case_bytes) >= case_bytes) {
    entry.cached_data = read_case(i, entry.sampling_info.shape, std::nullopt);
  } else {
    remaining_cache_bytes_ += case_bytes;
  }
  entry.is_loaded = true;
  return entry;
}

std::shared_ptr<const CaseData> TrainingSet::get_case_data(Index i, const Box& box) const {
  const Entry& entry = load_entry(i);
  return entry.cached_data ? entry.cached_data : read_case(i, entry.sampling_info.shape, box);
}

}  // namespace nnunet
