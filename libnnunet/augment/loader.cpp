#include "augment/loader.h"

#include <numeric>
#include "base/statistics.h"

#include "augment/gpu_loader.h"
#include "augment/intensity.h"
#include "augment/morphology.h"
#include "augment/sample_queue.h"
#include "augment/spatial.h"
#include "backends/backend.h"
#include "base/vectorize.h"

namespace nnunet {
namespace {

NNUNET_VECTORIZED void zero_outside_mask(const Label* labels, std::span<float> values) {
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = labels[i] < 0 ? 0 : values[i];
}

NNUNET_VECTORIZED void replace_outside_with_background(std::span<Label> labels) {
  for (Label& label : labels) label = std::max<Label>(label, 0);
}

class CpuLoader : public BatchLoader {
 public:
  CpuLoader(const TrainingSet& training_set, const BatchConfig& config, const LoaderOptions& options)
      : training_set_(training_set),
        config_(config),
        slots_(SampleQueue::compute_slot_count(config.get_local_batch_size(), options.worker_count),
               {HostBatch(config), {{}, std::vector<std::string>(config.get_local_batch_size())}}),
        queue_(config.get_local_batch_size(), options.first_step, options.worker_count,
               [this](Index slot_index, Index step, Index sample_index) {
                 produce_sample(slots_[slot_index], step, sample_index);
               }) {}

  const Batch& get_next_batch() override {
    Slot& slot = slots_[queue_.wait_for_next_slot()];
    slot.batch.view = config_.make_view(slot.host_batch.images.data(), slot.host_batch.labels.data());
    return slot.batch;
  }

  WorkerTimings get_worker_timings() const override {
    return {queue_.get_busy_seconds(), training_set_.get_reading_seconds()};
  }

 private:
  struct Slot {
    HostBatch host_batch;
    Batch batch;
  };

  void produce_sample(Slot& slot, Index step, Index sample_index) const {
    const Index voxel_count = compute_voxel_count(config_.patch_config.patch_size);
    const PatchParams params =
        sample_patch_params(training_set_, config_, step, config_.get_first_sample() + sample_index);
    slot.batch.case_names[sample_index] = training_set_.get_case_name(params.case_index);
    render_patch(training_set_, config_.patch_config, params,
                 &slot.host_batch.images[sample_index * config_.get_input_channel_count() * voxel_count],
                 &slot.host_batch.labels[sample_index * voxel_count]);
  }

  const TrainingSet& training_set_;
  BatchConfig config_;
  std::vector<Slot> slots_;
  SampleQueue queue_;
};

class DummyLoader : public BatchLoader {
 public:
  DummyLoader(const BatchConfig& config, int label_count, Device device) : host_batch_(config) {
    Random random{config.seed};
    for (float& value : host_batch_.images) value = static_cast<float>(random.uniform(-1.7, 1.7));
    for (Label& label : host_batch_.labels) label = static_cast<Label>(random.uniform_int(label_count));
    batch_ = {config.make_view(host_batch_.images.data(), host_batch_.labels.data()),
              std::vector<std::string>(config.get_local_batch_size(), "noise")};
    if (device.is_gpu()) move_to_device(device);
  }

  const Batch& get_next_batch() override { return batch_; }

 private:
  void move_to_device(Device device) {
    const GpuBackend& backend = *get_cuda_backend();
    stream_ = backend.make_stream(device);
    for (TensorView* tensor : {&batch_.view.images, &batch_.view.labels}) {
      void* destination =
          device_memory_.emplace_back(backend.allocate(device, tensor->get_size_bytes())).get();
      stream_->copy_bytes(tensor->data, tensor->get_size_bytes(), destination);
      tensor->data = destination;
      tensor->device = device;
    }
    stream_->synchronize();
    batch_.view.producer = stream_.get();
  }

  HostBatch host_batch_;
  std::unique_ptr<Stream> stream_;
  std::vector<std::shared_ptr<void>> device_memory_;
  Batch batch_;
};

// Tolerates a small fraction of mismatches: rounding may move a border by one voxel, and the median filter
// propagates that difference.
bool passes_gpu_self_test(const TrainingSet& training_set, BatchConfig config, Device device) {
  config = {config.patch_config, 4};
  const HostBatch expected =
      copy_batch_to_host(config, CpuLoader(training_set, config, {.worker_count = 4}).get_next_batch().view);
  const HostBatch actual = copy_batch_to_host(
      config, make_gpu_loader(training_set, config, {.device = device})->get_next_batch().view);
  const auto compute_mismatch_fraction = [](const auto& a, const auto& b) {
    return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                                 [](float x, float y) {
                                   return std::abs(x - y) <= 1e-2F * std::max(1.0F, std::abs(x) / 8) ? 0.0
                                                                                                     : 1.0;
                                 }) /
           static_cast<double>(a.size());
  };
  return compute_mismatch_fraction(expected.images, actual.images) < 1e-2 &&
         compute_mismatch_fraction(expected.labels, actual.labels) < 1e-3;
}

}  // namespace

HostBatch copy_batch_to_host(const BatchConfig& config, const BatchView& view) {
  HostBatch host_batch(config);
  const auto* images = view.images.get_data<float>();
  const auto* labels = view.labels.get_data<Label>();
  if (view.producer == nullptr) {
    std::copy_n(images, host_batch.images.size(), host_batch.images.begin());
    std::copy_n(labels, host_batch.labels.size(), host_batch.labels.begin());
  } else {
    view.producer->copy(images, std::ssize(host_batch.images), host_batch.images.data());
    view.producer->copy(labels, std::ssize(host_batch.labels), host_batch.labels.data());
    view.producer->synchronize();
  }
  return host_batch;
}

PatchParams sample_patch_params(const TrainingSet& training_set, const BatchConfig& config, Index step,
                                Index sample_index) {
  Random random{config.seed, static_cast<std::uint64_t>(step), static_cast<std::uint64_t>(sample_index)};
  const bool force_foreground =
      config.use_probabilistic_oversampling
          ? random.bernoulli(config.foreground_fraction)
          : sample_index >= round_to_even(static_cast<double>(config.global_batch_size) *
                                          (1 - config.foreground_fraction));
  PatchParams params = sample_augmentation(config.patch_config, random);
  const std::vector<double>& cumulative_weights = config.cumulative_case_weights;
  params.case_index =
      cumulative_weights.empty()
          ? random.uniform_int(training_set.size())
          : std::ranges::upper_bound(cumulative_weights, random.uniform() * cumulative_weights.back()) -
                cumulative_weights.begin();
  params.crop = sample_crop(config.patch_config, training_set.get_sampling_info(params.case_index),
                            force_foreground, random);
  return params;
}

void render_patch(const TrainingSet& training_set, const PatchConfig& config, const PatchParams& params,
                  float* image, Label* labels) {
  const Index voxel_count = compute_voxel_count(config.patch_size);
  const auto get_channel = [&](Index c) { return std::span(image + c * voxel_count, voxel_count); };
  const Box box = compute_source_box(config, params, training_set.get_sampling_info(params.case_index).shape);
  const auto data = compute_voxel_count(box.get_shape()) > 0
                        ? training_set.get_case_data(params.case_index, box)
                        : std::make_shared<const CaseData>();
  Mask previous_stage_mask(config.previous_stage_label_count > 0 ? 1 : 0, config.patch_size);
  extract_patch(config, params, *data, box,
                {std::span(image, config.channel_count * voxel_count), std::span(labels, voxel_count),
                 previous_stage_mask.values});

  for (const IntensityParams& intensity_params : params.intensity_params)
    apply_intensity_transform(intensity_params, config.patch_size, get_channel(intensity_params.channel));
  for (Index c = 0; c < std::ssize(config.is_channel_masked); ++c) {
    if (config.is_channel_masked[c]) zero_outside_mask(labels, get_channel(c));
  }
  replace_outside_with_background(std::span(labels, voxel_count));
  for (const MorphologyParams& morphology_params : params.morphology)
    apply_morphology(morphology_params, previous_stage_mask);
  write_one_hot(previous_stage_mask, config.previous_stage_label_count,
                image + config.channel_count * voxel_count);
}

std::unique_ptr<BatchLoader> make_loader(const Context& context, const TrainingSet& training_set,
                                         const BatchConfig& config, const LoaderOptions& options) {
  // Cascade augmentation needs connected components, which only the CPU implements.
  if (options.device.is_gpu() && config.patch_config.previous_stage_label_count == 0) {
    if (passes_gpu_self_test(training_set, config, options.device))
      return make_gpu_loader(training_set, config, options);
    context.log("Augmentation on the GPU failed its self-test, so the CPU does it");
  }
  return std::make_unique<CpuLoader>(training_set, config, options);
}

Index estimate_loader_bytes(const BatchConfig& config, int worker_count) {
  return SampleQueue::compute_slot_count(config.get_local_batch_size(), worker_count) *
         config.get_batch_bytes();
}

std::unique_ptr<BatchLoader> make_dummy_loader(const BatchConfig& config, int label_count, Device device) {
  return std::make_unique<DummyLoader>(config, label_count, device);
}

}  // namespace nnunet
