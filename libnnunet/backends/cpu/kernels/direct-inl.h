// Gathers the left-hand matrix of a direct convolution (im2col).
#if defined(NNUNET_DIRECT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NNUNET_DIRECT_INL_H
#undef NNUNET_DIRECT_INL_H
#else
#define NNUNET_DIRECT_INL_H
#endif

#include "backends/cpu/kernels/direct_plan.h"
#include "backends/cpu/kernels/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nnunet::HWY_NAMESPACE {

// Gathers a block of rows whose columns are (read offset, channel). The channels of a planar tensor, which
// are few, are not padded.
class RowGatherer {
 public:
  RowGatherer(const DirectPlan& plan, Prologues prologues, Range channels, Index rows_per_block)
      : plan_(plan),
        prologues_(prologues),
        channels_{channels.begin,
                  prologues[0].is_planar ? std::min(channels.end, prologues[0].channel_count) : channels.end},
        block_stride_(prologues[0].is_planar ? kPlanarRows * kCacheLineFloats
                                             : (rows_per_block * kCacheLineFloats) | kCacheLineFloats) {}

  Index get_channel_count() const { return channels_.size(); }
  Index get_column_count() const { return std::ssize(plan_.read_offsets) * get_channel_count(); }
  Index get_block_stride() const { return block_stride_; }
  Index get_float_count() const { return ceil_div(get_column_count(), kCacheLineFloats) * block_stride_; }
  Index get_column_offset(Index column) const {
    return column / kCacheLineFloats * block_stride_ + column % kCacheLineFloats;
  }

  void gather_rows(std::span<const RowRun> runs, float* destination) const {
    for (const RowRun& run : runs) {
      for (Index read_index = 0; read_index < std::ssize(plan_.read_offsets); ++read_index) {
        const auto [valid_rows, voxel] = plan_.locate_read(run, plan_.read_offsets[read_index]);
        prologues_[0].is_planar
            ? gather_planar(run, read_index, valid_rows, voxel, destination + run.first_row)
            : gather_vectors(run, read_index, valid_rows, voxel,
                             destination + run.first_row * kCacheLineFloats);
      }
    }
  }

 private:
  HWY_INLINE void gather_vectors(const RowRun& run, Index read_index, Range valid_rows, Index voxel,
                                 float* rows) const {
    const Index x_stride = plan_.source_stride[2], row_count = run.row_count;
    for (Index c = 0; c < get_channel_count(); c += kLanes) {
      float* HWY_RESTRICT destination = rows + get_column_offset(read_index * get_channel_count() + c);
      for (Index i = 0; i < valid_rows.begin; ++i)
        store_vector(broadcast(0), destination + i * kCacheLineFloats);
      with_reader(prologues_, run.sample, channels_.begin + c, [=](const auto reader) HWY_ATTR {
        for (Index i = valid_rows.begin; i < valid_rows.end; ++i)
          store_vector(reader[(voxel + i * x_stride) * reader.pitch], destination + i * kCacheLineFloats);
      });
      for (Index i = valid_rows.end; i < row_count; ++i)
        store_vector(broadcast(0), destination + i * kCacheLineFloats);
    }
  }

  HWY_INLINE void gather_planar(const RowRun& run, Index read_index, Range valid_rows, Index voxel,
                                float* rows) const {
    for (Index c = 0; c < get_channel_count(); ++c) {
      float* HWY_RESTRICT destination = rows + (read_index * get_channel_count() + c) * kPlanarRows;
      const float* source =
          prologues_[0].data + (run.sample * (prologues_[0].channel_count - 1) + channels_.begin + c) *
                                   compute_voxel_count(plan_.source_shape);
      if (valid_rows.begin > 0) std::fill_n(destination, valid_rows.begin, 0);
      if (const Index x_stride = plan_.source_stride[2]; x_stride > 1) {
        for (Index i = valid_rows.begin; i < valid_rows.end; ++i)
          destination[i] = source[voxel + i * x_stride];
      } else if (valid_rows.size() > 0) {
        std::copy_n(source + voxel + valid_rows.begin, valid_rows.size(), destination + valid_rows.begin);
      }
      if (valid_rows.end < run.row_count)
        std::fill(destination + valid_rows.end, destination + run.row_count, 0);
    }
  }

  const DirectPlan& plan_;
  Prologues prologues_;
  Range channels_;
  Index block_stride_;
};

}  // namespace nnunet::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
