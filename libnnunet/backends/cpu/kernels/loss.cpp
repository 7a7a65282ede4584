// The CPU loss, in two passes over the logits: the first computes the probabilities and their sums, and the
// second replaces the probabilities with the gradient.
#include <numeric>

#include "backends/formulas/dice.h"
#include "backends/formulas/top_k.h"
#include "backends/loss.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/loss.cpp"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>

#include "backends/cpu/kernels/operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nnunet::HWY_NAMESPACE {
namespace {

constexpr Index kStripVoxels = 256;  // small enough for the logits of all classes to stay cached
constexpr Index kChunkVoxels = 64 * kStripVoxels;

struct ClassSums {
  double intersection = 0,
         cardinality = 0;  // sum(p * y) and sum(p + y), for probability p and one-hot target y
};

struct ChunkSums {
  std::vector<ClassSums> class_sums;
  double cross_entropy = 0, valid_count = 0;
};

HWY_INLINE double reduce_sum(V value) { return hn::ReduceSum(D(), value); }
// The exponent is clamped to -60 to avoid denormals, which are slow.
HWY_INLINE V compute_exp(V exponent) { return hn::Exp(D(), hn::Max(exponent, broadcast(-60))); }
HWY_INLINE V compute_log1p(V value) { return hn::Log1p(D(), value); }
HWY_INLINE V compute_abs(V value) { return hn::Abs(value); }
HWY_INLINE V compute_max(V first, V second) { return hn::Max(first, second); }
HWY_INLINE V select_by_sign(V value, V if_non_negative, V if_negative) {
  return hn::IfThenElse(hn::Ge(value, broadcast(0)), if_non_negative, if_negative);
}

#define NNUNET_VOXEL_FUNCTION HWY_INLINE
#include "backends/formulas/voxel_loss-inl.h"

// Up to kStripVoxels consecutive voxels of one sample. Lanes past the end are treated as ignored voxels.
class VoxelStrip {
 public:
  VoxelStrip(const Loss& loss, Index voxel_count, float* logits, const Label* targets, Index strip_length)
      : loss_(loss),
        class_count_(loss.labels.get_output_channel_count()),
        class_stride_(voxel_count),
        strip_length_(strip_length),
        logits_(logits) {
    const int ignore_label = loss.labels.ignore_label.value_or(-1);
    for (Index i = 0; i < round_up(strip_length, kLanes); ++i)
      labels_[i] = i < strip_length && targets[i] != ignore_label ? static_cast<float>(targets[i]) : -1;
  }

  // Replaces the logits with probabilities. Writes each voxel's cross-entropy to `voxel_losses` unless it is
  // null.
  void forward(ChunkSums& sums, float* voxel_losses) {
    alignas(64) float cross_entropy[kStripVoxels];
    loss_.labels.has_regions() ? apply_sigmoid(cross_entropy) : apply_softmax(cross_entropy);
    V cross_entropy_sum = broadcast(0), valid_count = broadcast(0);
    for (Index i = 0; i < strip_length_; i += kLanes) {
      const V value = hn::Mul(load_vector(cross_entropy + i), get_valid_mask(i));
      cross_entropy_sum = hn::Add(cross_entropy_sum, value);
      valid_count = hn::Add(valid_count, get_valid_mask(i));
      if (voxel_losses != nullptr) hn::StoreN(value, D(), voxel_losses + i, strip_length_ - i);
    }
    sums.cross_entropy += reduce_sum(cross_entropy_sum);
    sums.valid_count += reduce_sum(valid_count);
    for (Index c = 0; c < class_count_; ++c) {
      V intersection = broadcast(0), cardinality = broadcast(0);
      for (Index i = 0; i < strip_length_; i += kLanes) {
        const V p = hn::Mul(load_values(c, i), get_valid_mask(i)), y = get_one_hot(c, i);
        intersection = hn::MulAdd(p, y, intersection);
        cardinality = hn::Add(cardinality, hn::Add(p, y));
      }
      sums.class_sums[c].intersection += reduce_sum(intersection);
      sums.class_sums[c].cardinality += reduce_sum(cardinality);
    }
  }

  // Replaces the probabilities with the gradient. If `voxel_losses` is set (top-k loss), only voxels whose
  // loss is >= `threshold` have a cross-entropy term.
  void backward(const DiceGradient* dice_gradients, float cross_entropy_weight, const float* voxel_losses,
                float threshold) {
    const auto smoothing = static_cast<float>(loss_.settings.label_smoothing);
    const bool has_regions = loss_.labels.has_regions();
    for (Index i = 0; i < strip_length_; i += kLanes) {
      V weight = broadcast(cross_entropy_weight), mean = broadcast(0);
      if (voxel_losses != nullptr)
        weight = hn::IfThenElseZero(
            hn::Ge(hn::LoadN(D(), voxel_losses + i, strip_length_ - i), broadcast(threshold)), weight);
      for (Index c = 0; c < class_count_ && !has_regions; ++c)
        mean = hn::MulAdd(load_values(c, i), compute_dice_derivative(dice_gradients[c], get_one_hot(c, i)),
                          mean);
      for (Index c = 0; c < class_count_; ++c) {
        const V y = get_one_hot(c, i);
        const V gradient =
            get_valid_mask(i) *
            compute_logit_gradient(has_regions, load_values(c, i), smooth_target(y, smoothing, class_count_),
                                   compute_dice_derivative(dice_gradients[c], y), mean, weight);
        // Flushes values below 1e-20 to zero, because later products with them would be denormal.
        store_values(c, i, hn::IfThenZeroElse(hn::Lt(hn::Abs(gradient), broadcast(1e-20F)), gradient));
      }
    }
  }

 private:
  HWY_INLINE V load_values(Index c, Index i) const {
    return hn::LoadN(D(), logits_ + c * class_stride_ + i, strip_length_ - i);
  }
  HWY_INLINE void store_values(Index c, Index i, V value) {
    hn::StoreN(value, D(), logits_ + c * class_stride_ + i, strip_length_ - i);
  }
  HWY_INLINE V get_valid_mask(Index i) const {
    return hn::IfThenElseZero(hn::Ge(load_vector(labels_ + i), broadcast(0)), broadcast(1));
  }

  HWY_INLINE V get_one_hot(Index c, Index i) const {
    const auto match_label = [&](Index label) HWY_ATTR {
      return hn::IfThenElseZero(hn::Eq(load_vector(labels_ + i), broadcast(static_cast<float>(label))),
                                broadcast(1));
    };
    if (!loss_.labels.has_regions()) return match_label(c);
    V region_mask = broadcast(0);
    for (const int label : loss_.labels.targets[c].labels)
      region_mask = hn::Max(region_mask, match_label(label));
    return region_mask;
  }

  void apply_softmax(float* cross_entropy) {
    const auto smoothing = static_cast<float>(loss_.settings.label_smoothing);
    for (Index i = 0; i < strip_length_; i += kLanes) {
      V max_logit = load_values(0, i), sum = broadcast(0), target_logit = broadcast(0);
      for (Index c = 1; c < class_count_; ++c) max_logit = hn::Max(max_logit, load_values(c, i));
      for (Index c = 0; c < class_count_; ++c) {
        const V logit = hn::Sub(load_values(c, i), max_logit), exponential = compute_exp(logit);
        target_logit =
            hn::MulAdd(logit, smooth_target(get_one_hot(c, i), smoothing, class_count_), target_logit);
        sum = hn::Add(sum, exponential);
        store_values(c, i, exponential);
      }
      store_vector(hn::Sub(hn::Log(D(), sum), target_logit), cross_entropy + i);
      const V scale = hn::Div(broadcast(1), sum);
      for (Index c = 0; c < class_count_; ++c) store_values(c, i, hn::Mul(load_values(c, i), scale));
    }
  }

  void apply_sigmoid(float* cross_entropy) {
    for (Index i = 0; i < strip_length_; i += kLanes) {
      V sum = broadcast(0);
      for (Index c = 0; c < class_count_; ++c) {
        const V logit = load_values(c, i), exp_negative_abs = compute_exp_negative_abs(logit);
        sum = hn::Add(sum, compute_binary_cross_entropy(logit, exp_negative_abs, get_one_hot(c, i)));
        store_values(c, i, compute_sigmoid(logit, exp_negative_abs));
      }
      store_vector(sum, cross_entropy + i);
    }
  }

  const Loss& loss_;
  int class_count_;
  Index class_stride_, strip_length_;
  float* logits_;
  alignas(64) float labels_[kStripVoxels];
};

// Returns the sums of each sample of the global batch, all-reduced over the ranks.
std::vector<ChunkSums> reduce_sample_sums(const Loss& loss, Index batch_size,
                                          std::span<const ChunkSums> chunks) {
  const Index class_count = loss.labels.get_output_channel_count(), row_length = 2 * class_count + 2,
              global_batch_size = batch_size + loss.shard.remote_sample_count;
  std::vector<double> table(global_batch_size * row_length);
  for (Index i = 0; i < std::ssize(chunks); ++i) {
    double* row = &table[(loss.shard.first_sample + i * batch_size / std::ssize(chunks)) * row_length];
    *row++ += chunks[i].cross_entropy;
    *row++ += chunks[i].valid_count;
    for (const ClassSums& sums : chunks[i].class_sums) {
      *row++ += sums.intersection;
      *row++ += sums.cardinality;
    }
  }
  loss.shard.communicator->all_reduce(table);
  std::vector<ChunkSums> samples(global_batch_size);
  for (Index i = 0; i < global_batch_size; ++i) {
    const double* row = &table[i * row_length];
    samples[i] = {{}, row[0], row[1]};
    for (Index c = 1; c <= class_count; ++c) samples[i].class_sums.push_back({row[2 * c], row[2 * c + 1]});
  }
  return samples;
}

// Returns -mean(Dice). Writes its gradient, times `weight`, to `dice_gradients` as (sample, class).
double compute_dice_loss(const Loss& loss, std::span<const ChunkSums> samples, double weight,
                         std::vector<DiceGradient>& dice_gradients) {
  const Index batch_size = std::ssize(samples);
  const Index class_count = loss.labels.get_output_channel_count(),
              first_class = loss.labels.has_regions() ? 0 : 1, group_count = loss.batch_dice ? 1 : batch_size;
  const double mean_factor = 1 / static_cast<double>(group_count * (class_count - first_class));
  double dice_loss = 0;
  for (Index group = 0; group < group_count; ++group) {
    for (Index c = first_class; c < class_count; ++c) {
      ClassSums totals;
      for (const ChunkSums& sample : samples.subspan(group, batch_size / group_count)) {
        totals.intersection += sample.class_sums[c].intersection;
        totals.cardinality += sample.class_sums[c].cardinality;
      }
      const DiceTerm term = compute_dice_term(totals.intersection, totals.cardinality, loss.settings.smooth,
                                              weight * mean_factor);
      dice_loss -= mean_factor * term.dice;
      for (Index sample = group; sample < batch_size; sample += group_count)
        dice_gradients[sample * class_count + c] = term.gradient;
    }
  }
  return dice_loss;
}

double compute_loss_impl(const Loss& loss, Index batch_size, Index voxel_count, float* logits,
                         const Label* targets, std::optional<double> gradient_weight) {
  const Index class_count = loss.labels.get_output_channel_count(),
              chunks_per_sample = ceil_div(voxel_count, kChunkVoxels);
  const bool use_top_k = loss.settings.top_k_percent < 100;
  Buffer<float> voxel_losses(use_top_k ? batch_size * voxel_count : 0);
  const auto for_each_strip = [&](auto visitor) HWY_ATTR {
    parallel_for(batch_size * chunks_per_sample, [&](Index chunk) HWY_ATTR {
      const Index sample = chunk / chunks_per_sample, begin = chunk % chunks_per_sample * kChunkVoxels;
      for (Index first_voxel = begin; first_voxel < std::min(voxel_count, begin + kChunkVoxels);
           first_voxel += kStripVoxels) {
        VoxelStrip strip(loss, voxel_count, logits + sample * class_count * voxel_count + first_voxel,
                         targets + sample * voxel_count + first_voxel,
                         std::min(kStripVoxels, voxel_count - first_voxel));
        visitor(strip, chunk, use_top_k ? voxel_losses.data() + sample * voxel_count + first_voxel : nullptr);
      }
    });
  };
  std::vector<ChunkSums> chunks(batch_size * chunks_per_sample, {std::vector<ClassSums>(class_count)});
  for_each_strip([&](VoxelStrip& strip, Index chunk, float* strip_losses)
                     HWY_ATTR { strip.forward(chunks[chunk], strip_losses); });

  const std::vector<ChunkSums> samples = reduce_sample_sums(loss, batch_size, chunks);
  double cross_entropy = 0, valid_count = 0;
  for (const ChunkSums& sample : samples) {
    cross_entropy += sample.cross_entropy;
    valid_count += sample.valid_count;
  }
  if (loss.labels.has_regions()) valid_count *= static_cast<double>(class_count);
  float threshold = 0;
  if (use_top_k && std::isfinite(cross_entropy)) {
    Buffer<float> ranked_losses(samples.size() * voxel_count, 0);
    std::ranges::copy(voxel_losses, ranked_losses.begin() + loss.shard.first_sample * voxel_count);
    loss.shard.communicator->start_all_reduce(ranked_losses);
    loss.shard.communicator->wait_all_reduces();
    const Index top_k_count = compute_top_k_count(loss.settings.top_k_percent, valid_count);
    std::ranges::nth_element(ranked_losses, ranked_losses.begin() + top_k_count - 1, std::greater());
    threshold = ranked_losses[top_k_count - 1];
    cross_entropy = std::accumulate(ranked_losses.begin(), ranked_losses.begin() + top_k_count, 0.0);
    valid_count = static_cast<double>(top_k_count);
  }
  const double cross_entropy_weight = loss.settings.cross_entropy / std::max(valid_count, 1.0);
  std::vector<DiceGradient> dice_gradients(samples.size() * class_count);
  const double dice =
      compute_dice_loss(loss, samples, loss.settings.dice * gradient_weight.value_or(0), dice_gradients);
  if (gradient_weight) {
    for_each_strip([&](VoxelStrip& strip, Index chunk, const float* strip_losses) HWY_ATTR {
      strip.backward(
          dice_gradients.data() + (loss.shard.first_sample + chunk / chunks_per_sample) * class_count,
          static_cast<float>(cross_entropy_weight * *gradient_weight), strip_losses, threshold);
    });
  }
  return cross_entropy_weight * cross_entropy + loss.settings.dice * dice;
}

}  // namespace
}  // namespace nnunet::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nnunet {

HWY_EXPORT(compute_loss_impl);

double compute_loss(const Loss& loss, Index batch_size, Index voxel_count, float* logits,
                    const Label* targets, std::optional<double> gradient_weight) {
  return HWY_DYNAMIC_DISPATCH(compute_loss_impl)(loss, batch_size, voxel_count, logits, targets,
                                                 gradient_weight);
}

void downsample_labels(const Label* labels, Index batch_size, const Shape& shape,
                       const Shape& downsample_factor, Label* destination) {
  for (Index z = downsample_factor[0] / 2; z < batch_size * shape[0]; z += downsample_factor[0]) {
    for (Index y = downsample_factor[1] / 2; y < shape[1]; y += downsample_factor[1]) {
      for (Index x = downsample_factor[2] / 2; x < shape[2]; x += downsample_factor[2])
        *destination++ = labels[(z * shape[1] + y) * shape[2] + x];
    }
  }
}

}  // namespace nnunet
#endif
