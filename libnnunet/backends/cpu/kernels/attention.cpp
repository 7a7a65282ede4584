// SIMD implementation of backends/cpu/kernels/attention.h.
//
// One side's tokens are the lanes of a panel, and the other side's are rows. So the softmax needs no
// reduction across lanes, and a head's width needs no padding in either product.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/attention.cpp"
#include <hwy/foreach_target.h>

// Must follow foreach_target.h.
#include <hwy/contrib/math/fast_math-inl.h>

#include <numeric>

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/multiply-inl.h"
#include "runtime/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace nnunet::HWY_NAMESPACE {
namespace {

// Rows per block: a multiple of the micro-kernel's rows and of a cache line, with the scores of a panel in
// the L1 cache.
constexpr Index kBlockTokens = 192, kScoreCount = kBlockTokens * kPanelWidth;
// The tokens of the panels that share each block of rows while it is in the L2 cache.
constexpr Index kGroupTokens = 128, kPanelsPerGroup = kGroupTokens / kPanelWidth;

// The layout of a (sample, token, padded channel) tensor. `head` counts through the heads of all samples.
struct HeadLayout {
  Attention attention;
  Index token_count;
  Index width = attention.channel_count / attention.head_count,
        pitch = compute_pitch(attention.channel_count),
        total_head_count = attention.batch_size * attention.head_count;

  Index get_offset(Index head, Index token) const {
    return (head / attention.head_count * token_count + token) * pitch + head % attention.head_count * width;
  }
  Index get_float_count() const { return attention.batch_size * token_count * pitch; }
  Index get_panel_size() const { return width * kPanelWidth; }
  float get_score_scale() const { return 1 / std::sqrt(static_cast<float>(width)); }

  // Calls visitor(head, tokens) in parallel on ranges of `chunk_size` tokens.
  template <class Visitor>
  void for_each_chunk(Index chunk_size, Visitor visitor) const {
    const Index chunk_count = ceil_div(token_count, chunk_size);
    parallel_for(total_head_count * chunk_count, [&](Index i) HWY_ATTR {
      const Index first_token = i % chunk_count * chunk_size;
      visitor(i / chunk_count, Range{first_token, std::min(token_count, first_token + chunk_size)});
    });
  }

  // Writes `factor` times `tokens` as (panel, channel, token in the panel), and zeroes the last panel's other
  // lanes.
  void load_panels(const float* tensor, Index head, Range tokens, float factor,
                   float* HWY_RESTRICT panels) const {
    std::fill_n(panels + tokens.size() / kPanelWidth * get_panel_size(),
                tokens.size() % kPanelWidth > 0 ? get_panel_size() : 0, 0);
    for (Index i = 0; i < tokens.size(); ++i) {
      const float* source = tensor + get_offset(head, tokens.begin + i);
      float* lane = panels + i / kPanelWidth * get_panel_size() + i % kPanelWidth;
      for (Index c = 0; c < width; ++c) lane[c * kPanelWidth] = factor * source[c];
    }
  }

  // The inverse of `load_panels`. The last head also zeroes the padding channels.
  void store_panels(const float* panels, Index head, Range tokens, float factor,
                    float* HWY_RESTRICT tensor) const {
    const Index padding = (head + 1) % attention.head_count == 0 ? pitch - attention.channel_count : 0;
    for (Index i = 0; i < tokens.size(); ++i) {
      float* destination = tensor + get_offset(head, tokens.begin + i);
      const float* lane = panels + i / kPanelWidth * get_panel_size() + i % kPanelWidth;
      for (Index c = 0; c < width; ++c) destination[c] = factor * lane[c * kPanelWidth];
      std::fill_n(destination + width, padding, 0);
    }
  }
};

// A tensor as the left-hand matrices of one of the two products, in blocks of kBlockTokens.
class PackedTensor {
 public:
  enum class Rows : std::uint8_t { tokens, channels };

  static Index get_float_count(const HeadLayout& layout) {
    return layout.total_head_count * round_up(layout.token_count, kBlockTokens) * compute_pitch(layout.width);
  }

  // Packs `tensor` into `storage`.
  PackedTensor(const HeadLayout& layout, const float* tensor, Rows rows, float* storage)
      : layout_(layout), rows_(rows), data_(storage) {
    const Index width = layout.width;
    layout.for_each_chunk(kBlockTokens, [&](Index head, Range tokens) HWY_ATTR {
      float* HWY_RESTRICT block = storage + get_block_offset(head, tokens.begin);
      for (Index i = 0; i < tokens.size(); ++i) {
        const float* source = tensor + layout.get_offset(head, tokens.begin + i);
        if (rows == Rows::channels) {
          float* column = block + (i / kCacheLineFloats * width * kCacheLineFloats) + i % kCacheLineFloats;
          for (Index c = 0; c < width; ++c) column[c * kCacheLineFloats] = source[c];
          continue;
        }
        for (Index c = 0; c < width; c += kLanes)
          store_vector(
              hn::LoadN(D(), source + c, width - c),
              block + c / kCacheLineFloats * kTokenRowsStride + i * kCacheLineFloats + c % kCacheLineFloats);
      }
    });
  }

  // With Rows::tokens, `panel` is (channel, lane), and `result` is set to (token, lane). With Rows::channels,
  // `panel` is (token, lane), and `result` accumulates (channel, lane).
  void multiply(Index head, Range tokens, const float* panel, float* result) const {
    const bool has_token_rows = rows_ == Rows::tokens;
    MatrixProduct product{
        .segments = {Segment{data_ + get_block_offset(head, tokens.begin), panel}},
        .segment_count = 1,
        .channel_count = has_token_rows ? layout_.width : tokens.size(),
        .block_stride = has_token_rows ? kTokenRowsStride : layout_.width * kCacheLineFloats,
        .should_accumulate = !has_token_rows,
        .prefetch_address = reinterpret_cast<const char*>(panel)};
    Prefetcher prefetcher;
    multiply_matrices(product, has_token_rows ? tokens.size() : layout_.width, result, prefetcher);
  }

 private:
  static constexpr Index kTokenRowsStride = kBlockTokens * kCacheLineFloats;

  Index get_block_offset(Index head, Index first_token) const {
    return (head * round_up(layout_.token_count, kBlockTokens) + first_token) * compute_pitch(layout_.width);
  }

  const HeadLayout& layout_;
  Rows rows_;
  const float* data_;
};

// Calls visitor(rows, panel_index) for each block of `row_count` rows and each panel of `tokens`.
template <class Visitor>
HWY_INLINE void for_each_tile(Index row_count, Range tokens, Visitor visitor) {
  for (Index first_row = 0; first_row < row_count; first_row += kBlockTokens) {
    for (Index panel = 0; panel < ceil_div(tokens.size(), kPanelWidth); ++panel)
      visitor(Range{first_row, std::min(row_count, first_row + kBlockTokens)}, panel);
  }
}

// The relative error is below 1e-5.
HWY_INLINE V compute_exponential(V non_positive) { return hn::FastExpMinusOrZero(D(), non_positive); }

// One step of the online softmax for one vector of queries. Replaces `scores` by their exponentials relative
// to the new maximum, and rescales `sum` and `output` to it.
HWY_INLINE void update_softmax(float* scores, Index row_count, float* maximum, float* sum, float* output,
                               Index width) {
  V new_maximum = load_vector(maximum);
  for (Index row = 0; row < row_count; ++row)
    new_maximum = hn::Max(new_maximum, load_vector(scores + row * kPanelWidth));
  const V correction = compute_exponential(hn::Sub(load_vector(maximum), new_maximum));
  V block_sum = broadcast(0);
  for (Index row = 0; row < row_count; ++row) {
    const V exponential = compute_exponential(hn::Sub(load_vector(scores + row * kPanelWidth), new_maximum));
    store_vector(exponential, scores + row * kPanelWidth);
    block_sum = hn::Add(block_sum, exponential);
  }
  store_vector(new_maximum, maximum);
  store_vector(hn::MulAdd(load_vector(sum), correction, block_sum), sum);
  for (Index c = 0; c < width; ++c)
    store_vector(hn::Mul(load_vector(output + c * kPanelWidth), correction), output + c * kPanelWidth);
}

void run_attention_impl(const Attention& attention, const AttentionTensors& tensors, Scratch& scratch) {
  const HeadLayout queries{attention, attention.query_count}, keys{attention, attention.key_count};
  const Index packed_size = PackedTensor::get_float_count(keys), panel_size = queries.get_panel_size();
  float* storage = scratch.get_shared_buffer(2 * packed_size);
  const PackedTensor packed_keys(keys, tensors.key, PackedTensor::Rows::tokens, storage),
      packed_values(keys, tensors.value, PackedTensor::Rows::channels, storage + packed_size);
  queries.for_each_chunk(kGroupTokens, [&](Index head, Range tokens) HWY_ATTR {
    float* scores = scratch.get_thread_buffer(kScoreCount + 2 * kPanelsPerGroup * panel_size);
    float *query_panels = scores + kScoreCount, *output_panels = query_panels + kPanelsPerGroup * panel_size;
    queries.load_panels(tensors.query, head, tokens, queries.get_score_scale(), query_panels);
    std::fill_n(output_panels, kPanelsPerGroup * panel_size, 0);
    std::array<float, kGroupTokens> maxima{}, sums{};
    maxima.fill(-INFINITY);
    for_each_tile(keys.token_count, tokens, [&](Range rows, Index panel) HWY_ATTR {
      float* output = output_panels + panel * panel_size;
      packed_keys.multiply(head, rows, query_panels + panel * panel_size, scores);
      for (Index lane = 0; lane < kPanelWidth; lane += kLanes) {
        const Index token = panel * kPanelWidth + lane;
        update_softmax(scores + lane, rows.size(), &maxima[token], &sums[token], output + lane,
                       queries.width);
      }
      packed_values.multiply(head, rows, scores, output);
    });
    for (Index token = 0; token < tokens.size(); token += kLanes) {
      const V inverse_sum = hn::Div(broadcast(1), load_vector(&sums[token]));
      float* output = output_panels + token / kPanelWidth * panel_size + token % kPanelWidth;
      for (Index c = 0; c < queries.width; ++c)
        store_vector(hn::Mul(load_vector(output + c * kPanelWidth), inverse_sum), output + c * kPanelWidth);
    }
    queries.store_panels(output_panels, head, tokens, 1, tensors.output);
    for (Index i = 0; i < round_up(tokens.size(), kPanelWidth) && tensors.normalizers != nullptr; ++i)
      tensors.normalizers[head * attention.get_normalizer_pitch() + tokens.begin + i] =
          maxima[i] + std::log(sums[i]);
  });
}

// The queries with the output's gradient, or the keys with the values. A product of two sides'
// `score_operand` gives the scores, and a product of their `probability_operand` the gradient of the
// probabilities.
struct Side {
  HeadLayout layout;
  const float *score_operand, *probability_operand;
};

// Both have the layout of AttentionTensors::normalizers.
struct QueryStatistics {
  const float* normalizers;
  const float* output_products;  // the dot product of the output and its gradient
};

// Computes the gradient of the `score_operand` of `lane_side`, and that of the values if it is the side of
// the keys. Each side recomputes the probabilities, so that no two threads add to one gradient.
template <bool kAreLanesKeys>
void compute_side_gradients(const Side& lane_side, const Side& row_side, const QueryStatistics& statistics,
                            float* score_operand_gradient, float* value_gradient, float* storage,
                            Scratch& scratch) {
  using enum PackedTensor::Rows;
  const HeadLayout &lanes = lane_side.layout, &row_layout = row_side.layout;
  const Index packed_size = PackedTensor::get_float_count(row_layout), panel_size = lanes.get_panel_size(),
              group_size = kPanelsPerGroup * panel_size;
  const PackedTensor score_rows(row_layout, row_side.score_operand, tokens, storage),
      probability_rows(row_layout, row_side.probability_operand, tokens, storage + packed_size),
      score_columns(row_layout, row_side.score_operand, channels, storage + 2 * packed_size);
  std::optional<PackedTensor> probability_columns;
  if (kAreLanesKeys)
    probability_columns.emplace(row_layout, row_side.probability_operand, channels,
                                storage + 3 * packed_size);
  lanes.for_each_chunk(kGroupTokens, [&](Index head, Range lane_tokens) HWY_ATTR {
    float* scores = scratch.get_thread_buffer(2 * kScoreCount + 4 * group_size);
    float *gradients = scores + kScoreCount, *score_panels = gradients + kScoreCount,
          *probability_panels = score_panels + group_size, *gradient_panels = probability_panels + group_size,
          *value_gradient_panels = gradient_panels + group_size;
    lanes.load_panels(lane_side.score_operand, head, lane_tokens, lanes.get_score_scale(), score_panels);
    lanes.load_panels(lane_side.probability_operand, head, lane_tokens, 1, probability_panels);
    std::fill_n(gradient_panels, 2 * group_size, 0);
    for_each_tile(row_layout.token_count, lane_tokens, [&](Range rows, Index panel) HWY_ATTR {
      score_rows.multiply(head, rows, score_panels + panel * panel_size, scores);
      probability_rows.multiply(head, rows, probability_panels + panel * panel_size, gradients);
      const Index first_query = head * lanes.attention.get_normalizer_pitch() +
                                (kAreLanesKeys ? rows.begin : lane_tokens.begin + panel * kPanelWidth);
      for (Index i = 0; i < rows.size() * kPanelWidth; i += kLanes) {
        const auto load_statistic = [&](const float* values) HWY_ATTR {
          return kAreLanesKeys ? broadcast(values[first_query + i / kPanelWidth])
                               : load_vector(values + first_query + i % kPanelWidth);
        };
        const V probability = compute_exponential(
            hn::Min(hn::Sub(load_vector(scores + i), load_statistic(statistics.normalizers)), broadcast(0)));
        store_vector(probability, scores + i);
        store_vector(hn::Mul(probability,
                             hn::Sub(load_vector(gradients + i), load_statistic(statistics.output_products))),
                     gradients + i);
      }
      score_columns.multiply(head, rows, gradients, gradient_panels + panel * panel_size);
      if (probability_columns)
        probability_columns->multiply(head, rows, scores, value_gradient_panels + panel * panel_size);
    });
    lanes.store_panels(gradient_panels, head, lane_tokens, lanes.get_score_scale(), score_operand_gradient);
    if (kAreLanesKeys) lanes.store_panels(value_gradient_panels, head, lane_tokens, 1, value_gradient);
  });
}

std::array<const float*, 3> compute_gradients_impl(const Attention& attention,
                                                   const AttentionTensors& tensors,
                                                   const float* output_gradient, Scratch& scratch) {
  const Side queries{{attention, attention.query_count}, tensors.query, output_gradient},
      keys{{attention, attention.key_count}, tensors.key, tensors.value};
  std::vector<float> output_products(attention.get_normalizer_count());
  queries.layout.for_each_chunk(kGroupTokens, [&](Index head, Range tokens) HWY_ATTR {
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const Index offset = queries.layout.get_offset(head, token);
      output_products[head * attention.get_normalizer_pitch() + token] =
          std::inner_product(tensors.output + offset, tensors.output + offset + queries.layout.width,
                             output_gradient + offset, 0.0F);
    }
  });
  const Index query_size = queries.layout.get_float_count(), key_size = keys.layout.get_float_count(),
              packed_size = std::max(PackedTensor::get_float_count(queries.layout),
                                     PackedTensor::get_float_count(keys.layout));
  float* query_gradient = scratch.get_shared_buffer(query_size + 2 * key_size + 4 * packed_size);
  float *key_gradient = query_gradient + query_size, *value_gradient = key_gradient + key_size,
        *storage = value_gradient + key_size;
  const QueryStatistics statistics{tensors.normalizers, output_products.data()};
  compute_side_gradients<false>(queries, keys, statistics, query_gradient, nullptr, storage, scratch);
  compute_side_gradients<true>(keys, queries, statistics, key_gradient, value_gradient, storage, scratch);
  return {query_gradient, key_gradient, value_gradient};
}

}  // namespace
}  // namespace nnunet::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nnunet {

HWY_EXPORT(run_attention_impl);
HWY_EXPORT(compute_gradients_impl);

void run_attention(const Attention& attention, const AttentionTensors& tensors, Scratch& scratch) {
  HWY_DYNAMIC_DISPATCH(run_attention_impl)(attention, tensors, scratch);
}

std::array<const float*, 3> compute_attention_gradients(const Attention& attention,
                                                        const AttentionTensors& tensors,
                                                        const float* output_gradient, Scratch& scratch) {
  return HWY_DYNAMIC_DISPATCH(compute_gradients_impl)(attention, tensors, output_gradient, scratch);
}

}  // namespace nnunet
#endif
