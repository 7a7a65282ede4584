// SIMD implementations of backends/cpu/kernels/voxelwise.h.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/voxelwise.cpp"
#include <hwy/foreach_target.h>

// Must follow foreach_target.h.
#include <hwy/contrib/math/math-inl.h>

#include <numbers>

#include "backends/cpu/kernels/voxel_runs-inl.h"
#include "backends/cpu/kernels/voxelwise.h"

HWY_BEFORE_NAMESPACE();
namespace nnunet::HWY_NAMESPACE {
namespace {

// The channels of one voxel.
struct Row {
  Index sample, voxel, channel_count;  // `voxel` is relative to the sample
  std::array<const float*, 2> inputs;
  float* output;
  PartialSums& sums;

  HWY_INLINE V load(int input, Index channel) const { return load_vector(inputs[input] + channel); }

  template <class Function>
  HWY_INLINE void store_each(Function function) const {
    for (Index c = 0; c < channel_count; c += kLanes) store_vector(function(c), output + c);
  }

  template <class Function>
  HWY_INLINE V compute_mean(Function function) const {
    V sum = broadcast(0);
    for (Index c = 0; c < channel_count; c += kLanes)
      sum = hn::Add(sum, hn::IfThenElseZero(hn::FirstN(D(), channel_count - c), function(c)));
    return hn::Div(hn::SumOfLanes(D(), sum), broadcast(static_cast<float>(channel_count)));
  }
};

// Returns the rows in the tensor itself if `prologue` is the identity, and otherwise in `buffer`.
const float* read_rows(const Prologue& prologue, Index sample, Index first_voxel, Index row_count,
                       float* buffer) {
  const Index pitch = prologue.get_pitch();
  if (prologue.scale == nullptr) return prologue.data + first_voxel * pitch;
  for (Index c = 0; c < pitch; c += kLanes) {
    with_reader({&prologue, 1}, sample, c, [=](const auto reader) HWY_ATTR {
      for (Index i = 0; i < row_count; ++i)
        store_vector(reader[(first_voxel + i) * pitch], buffer + i * pitch + c);
    });
  }
  return buffer;
}

void write_rows(const float* rows, const Epilogue& epilogue, Index sample, Index first_voxel, Index row_count,
                PartialSums& sums) {
  const Index pitch = epilogue.get_pitch();
  for (Index c = 0; c < pitch; c += kLanes) {
    with_writer({&epilogue, 1}, sample, c, false, sums, [=](auto& writer) HWY_ATTR {
      for (Index i = 0; i < row_count; ++i)
        writer.write((first_voxel + i) * pitch, load_vector(rows + i * pitch + c));
    });
  }
}

// The operands of one pass. If `output.data` is null, the pass only adds to `output.sums`.
struct Pass {
  const VoxelwiseOperation& operation;
  Prologues inputs;
  const Epilogue& output;
  Scratch& scratch;

  template <class Visitor>
  void for_each_row(Visitor visitor) const {
    const Index voxel_count = compute_voxel_count(operation.shape), pitch = output.get_pitch(),
                channel_count = output.channel_count;
    const bool is_plain_output =
        output.sums == nullptr && !output.should_accumulate && output.pre_activation.data == nullptr;
    for_each_run(operation.batch_size, voxel_count, voxel_count, {&output, 1},
                 [&](Index sample, Index first_voxel, Index row_count, PartialSums& sums) HWY_ATTR {
                   float* buffer = scratch.get_thread_buffer(3 * kRunLength * pitch);
                   const float* first_rows =
                       read_rows(inputs[0], sample, first_voxel, row_count, buffer + kRunLength * pitch);
                   const float* second_rows = inputs.size() > 1
                                                  ? read_rows(inputs[1], sample, first_voxel, row_count,
                                                              buffer + 2 * kRunLength * pitch)
                                                  : first_rows;
                   float* output_rows = is_plain_output ? output.data + first_voxel * pitch : buffer;
                   for (Index i = 0; i < row_count; ++i) {
                     const Row row{sample,
                                   first_voxel - sample * voxel_count + i,
                                   channel_count,
                                   {first_rows + i * pitch, second_rows + i * pitch},
                                   output_rows + i * pitch,
                                   sums};
                     visitor(row);
                     std::fill(row.output + channel_count, row.output + pitch, 0);
                   }
                   if (!is_plain_output && output.data != nullptr)
                     write_rows(buffer, output, sample, first_voxel, row_count, sums);
                 });
  }

  // Stores function(row, channel).
  template <class Function>
  void transform(Function function) const {
    for_each_row([=](const Row& row)
                     HWY_ATTR { row.store_each([&](Index c) HWY_ATTR { return function(row, c); }); });
  }
};

HWY_INLINE V compute_sigmoid(V x) {
  // The bound keeps the exponential finite.
  return hn::Div(broadcast(1), hn::Add(broadcast(1), hn::Exp(D(), hn::Min(hn::Neg(x), broadcast(80)))));
}

// The standard normal distribution at `x`. The cumulative function is formula 26.2.17 of Abramowitz and
// Stegun, whose absolute error is below 1e-7. Highway has no erf.
struct NormalDistribution {
  V density, cumulative;

  HWY_INLINE explicit NormalDistribution(V x)
      : density(hn::Mul(hn::Exp(D(), hn::Mul(hn::Mul(x, x), broadcast(-0.5F))),
                        broadcast(std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>))),
        cumulative(density) {
    const V t = hn::Div(broadcast(1), hn::MulAdd(hn::Abs(x), broadcast(0.2316419F), broadcast(1)));
    V polynomial = broadcast(0);
    for (const float coefficient : {1.330274429F, -1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F})
      polynomial = hn::Mul(hn::Add(polynomial, broadcast(coefficient)), t);
    const V tail = hn::Mul(density, polynomial);
    cumulative = hn::IfThenElse(hn::Lt(x, broadcast(0)), tail, hn::Sub(broadcast(1), tail));
  }
};

// Normalises the channels of input 0.
struct RowNormalizer {
  const Row& row;
  V mean = row.compute_mean([&](Index c) HWY_ATTR { return row.load(0, c); }),
    inverse_deviation = broadcast(1);

  HWY_INLINE RowNormalizer(const Row& normalized_row, float epsilon) : row(normalized_row) {
    const V variance = row.compute_mean([&](Index c) HWY_ATTR { return hn::Mul(load(c), load(c)); });
    inverse_deviation = hn::Div(broadcast(1), hn::Sqrt(hn::Add(variance, broadcast(epsilon))));
  }

  HWY_INLINE V load(Index channel) const {
    return hn::Mul(hn::Sub(row.load(0, channel), mean), inverse_deviation);
  }
};

// `direction` is 1, or -1 for the inverse rotation.
void rotate_pairs(const Pass& pass, float direction) {
  const Shape& shape = pass.operation.shape;
  const Index pitch = pass.output.get_pitch(),
              head_channel_count = pass.output.channel_count / pass.operation.head_count;
  // For each axis and coordinate, a row of cosines and a row of signed sines. Channels of the other axes are
  // 0.
  std::array<std::vector<float>, 3> tables;
  for (int axis = 0; axis < 3; ++axis) tables[axis].resize(shape[axis] * 2 * pitch);
  for (Index pair = 0; pair < head_channel_count / 2; ++pair) {
    const auto [axis, frequency] = get_rotation(head_channel_count, pair);
    for (Index coordinate = 0; coordinate < shape[axis]; ++coordinate) {
      const double angle = direction * frequency * static_cast<double>(coordinate);
      const auto cosine = static_cast<float>(std::cos(angle)), sine = static_cast<float>(std::sin(angle));
      for (Index c = 2 * pair; c < pass.output.channel_count; c += head_channel_count) {
        float* entry = &tables[axis][coordinate * 2 * pitch + c];
        entry[0] = entry[1] = cosine;
        entry[pitch] = -sine;
        entry[pitch + 1] = sine;
      }
    }
  }
  pass.for_each_row([&](const Row& row) HWY_ATTR {
    const float *z_row = &tables[0][row.voxel / shape[2] / shape[1] * 2 * pitch],
                *y_row = &tables[1][row.voxel / shape[2] % shape[1] * 2 * pitch],
                *x_row = &tables[2][row.voxel % shape[2] * 2 * pitch];
    const auto load_coefficients = [&](Index offset) HWY_ATTR {
      return hn::Add(hn::Add(load_vector(z_row + offset), load_vector(y_row + offset)),
                     load_vector(x_row + offset));
    };
    row.store_each([&](Index c) HWY_ATTR {
      return hn::MulAdd(row.load(0, c), load_coefficients(c),
                        hn::Mul(hn::Reverse2(D(), row.load(0, c)), load_coefficients(pitch + c)));
    });
  });
}

void run_voxelwise_impl(const VoxelwiseOperation& operation, Prologues inputs, const Epilogue& output,
                        Scratch& scratch) {
  const Pass pass{operation, inputs, output, scratch};
  const float *weight = operation.weight, *bias = operation.bias,
              *sample_factors = operation.sample_factors.data();
  switch (operation.type) {
    case OpType::layer_norm:
      return pass.for_each_row([&](const Row& row) HWY_ATTR {
        const RowNormalizer normalizer(row, operation.epsilon);
        row.store_each([&](Index c) HWY_ATTR {
          return hn::MulAdd(normalizer.load(c), load_vector(weight + c), load_vector(bias + c));
        });
      });
    case OpType::gelu:
      return pass.transform([](const Row& row, Index c) HWY_ATTR {
        return hn::Mul(row.load(0, c), NormalDistribution(row.load(0, c)).cumulative);
      });
    case OpType::silu:
      return pass.transform([](const Row& row, Index c) HWY_ATTR {
        return hn::Mul(row.load(0, c), compute_sigmoid(row.load(0, c)));
      });
    case OpType::sigmoid:
      return pass.transform([](const Row& row, Index c) HWY_ATTR { return compute_sigmoid(row.load(0, c)); });
    case OpType::multiply:
      return pass.transform([](const Row& row, Index c)
                                HWY_ATTR { return hn::Mul(row.load(0, c), row.load(1, c)); });
    case OpType::position_embedding:
      return pass.transform([=, pitch = output.get_pitch()](const Row& row, Index c) HWY_ATTR {
        return hn::Add(row.load(0, c), load_vector(weight + row.voxel * pitch + c));
      });
    case OpType::rotary_embedding:
      return rotate_pairs(pass, 1);
    default:  // scale and drop path
      return pass.transform([=](const Row& row, Index c) HWY_ATTR {
        const V value = hn::Mul(row.load(0, c), broadcast(sample_factors[row.sample]));
        return weight != nullptr ? hn::Mul(value, load_vector(weight + c)) : value;
      });
  }
}

void compute_input_gradient_impl(const VoxelwiseOperation& operation, const Prologue& input,
                                 const Prologue& output_gradient, const Epilogue& input_gradient,
                                 Scratch& scratch) {
  const std::array inputs{input, output_gradient};
  const Pass pass{operation, inputs, input_gradient, scratch},
      linear_pass{operation, {&output_gradient, 1}, input_gradient, scratch};
  const auto multiply_by_derivative = [&](auto compute_derivative) HWY_ATTR {
    pass.transform([=](const Row& row, Index c)
                       HWY_ATTR { return hn::Mul(row.load(1, c), compute_derivative(row.load(0, c))); });
  };
  switch (operation.type) {
    case OpType::layer_norm:
      return pass.for_each_row([&](const Row& row) HWY_ATTR {
        const RowNormalizer normalizer(row, operation.epsilon);
        const auto load_gradient = [&](Index c) HWY_ATTR {
          return hn::Mul(row.load(1, c), load_vector(operation.weight + c));
        };
        const V mean = row.compute_mean(load_gradient), projection = row.compute_mean([&](Index c) HWY_ATTR {
          return hn::Mul(load_gradient(c), normalizer.load(c));
        });
        row.store_each([&](Index c) HWY_ATTR {
          return hn::Mul(hn::NegMulAdd(normalizer.load(c), projection, hn::Sub(load_gradient(c), mean)),
                         normalizer.inverse_deviation);
        });
      });
    case OpType::gelu:
      return multiply_by_derivative([](V x) HWY_ATTR {
        const NormalDistribution distribution(x);
        return hn::MulAdd(x, distribution.density, distribution.cumulative);
      });
    case OpType::silu:
      return multiply_by_derivative([](V x) HWY_ATTR {
        const V sigmoid = compute_sigmoid(x);
        return hn::Mul(sigmoid, hn::MulAdd(x, hn::Sub(broadcast(1), sigmoid), broadcast(1)));
      });
    case OpType::sigmoid:
      return multiply_by_derivative([](V x) HWY_ATTR {
        const V sigmoid = compute_sigmoid(x);
        return hn::NegMulAdd(sigmoid, sigmoid, sigmoid);
      });
    case OpType::multiply:
      return run_voxelwise_impl(operation, inputs, input_gradient, scratch);
    case OpType::position_embedding:
      return linear_pass.transform([](const Row& row, Index c) HWY_ATTR { return row.load(0, c); });
    case OpType::rotary_embedding:
      return rotate_pairs(linear_pass, -1);
    default:  // scale and drop path
      return run_voxelwise_impl(operation, linear_pass.inputs, input_gradient, scratch);
  }
}

// `gradient` has no prologue.
void sum_over_samples(const Prologue& gradient, Index batch_size, Index voxel_count, float* sums) {
  parallel_for_chunks(voxel_count, 256, [&](Index begin, Index end) {
    std::fill(sums + begin * gradient.channel_count, sums + end * gradient.channel_count, 0);
    for (Index sample = 0; sample < batch_size; ++sample) {
      for (Index voxel = begin; voxel < end; ++voxel) {
        float* row = sums + voxel * gradient.channel_count;
        std::transform(row, row + gradient.channel_count,
                       gradient.data + (sample * voxel_count + voxel) * gradient.get_pitch(), row,
                       std::plus());
      }
    }
  });
}

void compute_parameter_gradient_impl(const VoxelwiseOperation& operation, const Prologue& input,
                                     const Prologue& output_gradient, std::span<float> weight_gradient,
                                     float* bias_gradient, Scratch& scratch) {
  if (operation.type == OpType::position_embedding)
    return sum_over_samples(output_gradient, operation.batch_size, compute_voxel_count(operation.shape),
                            weight_gradient.data());
  const Index pitch = input.get_pitch(), channel_count = input.channel_count;
  std::vector<double> sums(operation.batch_size * 2 * pitch);
  const std::array inputs{input, output_gradient};
  const Epilogue output{.channel_count = channel_count, .sums = sums.data()};
  Pass{operation, inputs, output, scratch}.for_each_row([&](const Row& row) HWY_ATTR {
    const auto accumulate = [&](auto load_factor) HWY_ATTR {
      for (Index c = 0; c < channel_count; c += kLanes) {
        add_to_doubles(row.load(1, c), row.sums.at(row.sample, c));
        add_to_doubles(hn::Mul(row.load(1, c), load_factor(c)), row.sums.at(row.sample, c) + pitch);
      }
    };
    if (operation.type == OpType::scale) return accumulate([&](Index c) HWY_ATTR { return row.load(0, c); });
    const RowNormalizer normalizer(row, operation.epsilon);
    accumulate([&](Index c) HWY_ATTR { return normalizer.load(c); });
  });
  // A scalar weight takes the sum over all channels.
  const auto reduce_sums = [&](Index sum_index, std::span<float> gradient) {
    std::vector<double> totals(gradient.size());
    for (Index sample = 0; sample < operation.batch_size && !totals.empty(); ++sample) {
      for (Index c = 0; c < channel_count; ++c)
        totals[c % totals.size()] +=
            operation.sample_factors[sample] * sums[(2 * sample + sum_index) * pitch + c];
    }
    std::ranges::copy(totals, gradient.begin());
  };
  if (bias_gradient != nullptr) reduce_sums(0, {bias_gradient, static_cast<std::size_t>(channel_count)});
  reduce_sums(1, weight_gradient);
}

}  // namespace
}  // namespace nnunet::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nnunet {

HWY_EXPORT(run_voxelwise_impl);
HWY_EXPORT(compute_input_gradient_impl);
HWY_EXPORT(compute_parameter_gradient_impl);

void run_voxelwise(const VoxelwiseOperation& operation, Prologues inputs, const Epilogue& output,
                   Scratch& scratch) {
  HWY_DYNAMIC_DISPATCH(run_voxelwise_impl)(operation, inputs, output, scratch);
}

void compute_voxelwise_input_gradient(const VoxelwiseOperation& operation, const Prologue& input,
                                      const Prologue& output_gradient, const Epilogue& input_gradient,
                                      Scratch& scratch) {
  HWY_DYNAMIC_DISPATCH(compute_input_gradient_impl)(operation, input, output_gradient, input_gradient,
                                                    scratch);
}

void compute_voxelwise_parameter_gradient(const VoxelwiseOperation& operation, const Prologue& input,
                                          const Prologue& output_gradient, std::span<float> weight_gradient,
                                          float* bias_gradient, Scratch& scratch) {
  HWY_DYNAMIC_DISPATCH(compute_parameter_gradient_impl)(operation, input, output_gradient, weight_gradient,
                                                        bias_gradient, scratch);
}

}  // namespace nnunet
#endif
