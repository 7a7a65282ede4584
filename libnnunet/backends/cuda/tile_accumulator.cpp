// Accumulates tiles on the GPU. The image is uploaded once and only masks are downloaded, unless
// `DeviceOutputs::on_slice` requests the logits.
#include <ranges>

#include "backends/cuda/kernels/window.h"
#include "backends/cuda/sessions.h"

namespace nnunet::cuda {
namespace {

Tile to_device_tile(const TileTask& task) {
  return {to_size(task.start), task.flip[0], task.flip[1], task.flip[2]};
}

Shape get_output_shape(const LinearResampling& resampling) {
  return {std::ssize(resampling[0]), std::ssize(resampling[1]), std::ssize(resampling[2])};
}

class GpuTileAccumulator : public TileAccumulator {
 public:
  GpuTileAccumulator(DeviceNetwork network, const TileModel& model, const Image& image, Index depth,
                     const DeviceOutputs& outputs)
      : network_(std::move(network)),
        model_(model),
        outputs_(outputs),
        channel_count_(static_cast<int>(image.channel_count)),
        slice_voxel_count_(image.shape[1] * image.shape[2]),
        slab_depth_(std::clamp<Index>((Index{1} << 24) / (slice_voxel_count_ * model.class_count), 1, depth)),
        image_(image.values) {
    window_ = {to_size(image.shape),
               to_size(model.patch_shape),
               allocate_ring<float>(depth, model.get_accumulated_channel_count()),
               allocate_ring<float>(depth, 1),
               allocate_ring<float>(slab_depth_ + 1, model.class_count),
               allocate_ring<Label>(slab_depth_ + 1, 1),
               {outputs.labels != nullptr && outputs.labels->has_regions()},
               stream_.get()};
    for (const LinearResampling& resampling : outputs.mask_resamplings)
      masks_.push_back({DeviceArray<LinearSample>(std::vector(std::from_range, std::views::join(resampling))),
                        DeviceArray<Label>(compute_voxel_count(get_output_shape(resampling)))});
  }

  void extract_tiles(std::span<const TileTask> tasks) override {
    const DeviceGuard guard(network_.device);
    // The host stays at most two batches ahead of the GPU, so progress is accurate and cancellation is
    // prompt.
    previous_batch_event_.synchronize();
    std::swap(previous_batch_event_, current_batch_event_);
    stream_.record_event(current_batch_event_);
    for (Index i = 0; i < std::ssize(tasks); ++i)
      extract_tile(window_, to_device_tile(tasks[i]), image_.data(), channel_count_,
                   network_.patches + i * channel_count_ * compute_voxel_count(model_.patch_shape));
  }

  void accumulate_fold(std::span<const TileTask> tasks, Index fold) override {
    const DeviceGuard guard(network_.device);
    const float* bias = network_.forward(fold);
    const TensorDescriptor descriptor = network_.executor.get_logit_descriptor(0);
    const char* logits = static_cast<const char*>(network_.executor.get_logits(0));
    for (Index i = 0; i < std::ssize(tasks); ++i) {
      accumulate_tile(
          window_, to_device_tile(tasks[i]), descriptor,
          logits + i * descriptor.voxel_count * descriptor.pitch * get_element_bytes(descriptor.precision),
          bias, tile_weights_.data(),
          static_cast<int>(model_.accumulates_features ? fold * model_.output_channel_count : 0), fold == 0);
    }
  }

  void finalize_slices_before(Index end) override {
    const DeviceGuard guard(network_.device);
    while (finalized_slice_count_ < end) {
      const int begin = std::exchange(finalized_slice_count_,
                                      static_cast<int>(std::min(end, finalized_slice_count_ + slab_depth_)));
      finalize_slices(window_, begin, finalized_slice_count_,
                      model_.accumulates_features ? deferred_head_weights_.data() : nullptr,
                      static_cast<int>(model_.fold_count), non_finite_flag_.data());
      for (std::size_t i = 0; i < masks_.size(); ++i)
        export_finalized_slices(outputs_.mask_resamplings[i], masks_[i]);
      for (int z = begin; z < finalized_slice_count_ && outputs_.on_slice; ++z) download_slice(z);
    }
  }

  std::vector<Mask> take_masks() override {
    const DeviceGuard guard(network_.device);
    require(non_finite_flag_.to_host(stream_)[0] == 0, "{}", kNonFiniteOutputMessage);
    std::vector<Mask> masks;
    for (std::size_t i = 0; i < masks_.size(); ++i) {
      Mask& mask = masks.emplace_back(1, get_output_shape(outputs_.mask_resamplings[i]),
                                      masks_[i].labels.to_host(stream_));
      if (!window_.label_rule.has_regions) continue;
      for (Label& value : mask.values) value = outputs_.labels->get_label(value);
    }
    return masks;
  }

 private:
  struct DeviceMask {
    DeviceArray<LinearSample> axis_samples;
    DeviceArray<Label> labels;
    int written_slice_count = 0;
  };

  template <class T>
  SliceRingBuffer<T> allocate_ring(Index depth, Index channel_count) {
    ring_allocations_.push_back(
        allocate_on_device(depth * slice_voxel_count_ * channel_count * Index{sizeof(T)}));
    return {static_cast<T*>(ring_allocations_.back().get()), static_cast<int>(depth),
            static_cast<int>(channel_count), slice_voxel_count_};
  }

  void export_finalized_slices(const LinearResampling& resampling, DeviceMask& mask) const {
    const int first_slice = mask.written_slice_count;
    while (mask.written_slice_count < std::ssize(resampling[0]) &&
           resampling[0][mask.written_slice_count].high < finalized_slice_count_)
      ++mask.written_slice_count;
    if (mask.written_slice_count > first_slice)
      export_slices(window_, to_size(get_output_shape(resampling)), mask.axis_samples.data(), first_slice,
                    mask.written_slice_count, mask.labels.data());
  }

  void download_slice(int z) {
    slice_logits_.resize(slice_voxel_count_ * model_.class_count);
    stream_.copy(window_.logits.at(z, 0), std::ssize(slice_logits_), slice_logits_.data());
    stream_.synchronize();
    outputs_.on_slice(z, slice_logits_);
  }

  DeviceNetwork network_;
  const TileModel& model_;
  DeviceOutputs outputs_;
  const CudaStream& stream_ = network_.executor.get_stream();
  int channel_count_, finalized_slice_count_ = 0;
  Index slice_voxel_count_, slab_depth_;  // voxels per slice; maximum slices finalized per kernel launch
  DeviceArray<float> image_, tile_weights_{model_.tile_weights.values},
      deferred_head_weights_{model_.deferred_head_weights};
  DeviceArray<int> non_finite_flag_{1};
  std::vector<std::shared_ptr<void>> ring_allocations_;
  std::vector<DeviceMask> masks_;
  SlidingWindowState window_{};
  Event previous_batch_event_{}, current_batch_event_{};
  Buffer<float> slice_logits_;
};

}  // namespace

std::unique_ptr<TileAccumulator> make_tile_accumulator(DeviceNetwork network, const TileModel& model,
                                                       const Image& image, Index depth,
                                                       const DeviceOutputs& outputs) {
  const DeviceGuard guard(network.device);
  return std::make_unique<GpuTileAccumulator>(std::move(network), model, image, depth, outputs);
}

}  // namespace nnunet::cuda
