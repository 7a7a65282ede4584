// The oneDNN convolution plug-in. It provides bfloat16 on AMX, and the benchmark baseline for our own
// kernels.
#include <omp.h>

#include <dnnl.hpp>
#include <numeric>

#include "backends/cpu/kernels/methods.h"
#include "backends/cpu/kernels/pointwise.h"
#include "platform/plugin.h"
#include "runtime/openmp_thread.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

using dnnl::memory;
using DataType = memory::data_type;
using FormatTag = memory::format_tag;

// oneDNN has its own OpenMP thread pool, which is given the thread count of the TBB arena.
dnnl::engine make_cpu_engine() {
  omp_set_num_threads(get_thread_count());
  return {dnnl::engine::kind::cpu, 0};
}

// Padding channels are passed to oneDNN as ordinary channels with zero weights. oneDNN caches primitives
// internally.
struct Problem {
  const Convolution& convolution;
  bool use_bf16 = convolution.method == Method::onednn_bf16;
  DataType type = use_bf16 ? DataType::bf16 : DataType::f32;
  std::vector<Index> input_offsets = convolution.compute_input_offsets(),
                     output_offsets = convolution.compute_output_offsets();
  memory::dims strides{convolution.stride.begin(), convolution.stride.end()},
      padding{convolution.padding.begin(), convolution.padding.end()};
  dnnl::engine engine = make_cpu_engine();
  dnnl::stream stream{engine};

  memory::desc make_tensor_descriptor(bool is_input, DataType data_type) const {
    const Shape shape = is_input ? convolution.input_shape : convolution.get_output_shape();
    return {{convolution.batch_size, std::ssize(is_input ? input_offsets : output_offsets), shape[0],
             shape[1], shape[2]},
            data_type,
            FormatTag::ndhwc};
  }

  memory::desc make_weights_descriptor(DataType data_type, FormatTag tag) const {
    const Shape& kernel = convolution.kernel;
    return {{std::ssize(output_offsets), std::ssize(input_offsets), kernel[0], kernel[1], kernel[2]},
            data_type,
            tag};
  }

  dnnl::convolution_forward::primitive_desc make_forward_descriptor(const memory::desc& layout,
                                                                    DataType result_type) const {
    dnnl::convolution_forward::primitive_desc descriptor(
        engine, dnnl::prop_kind::forward_training, dnnl::algorithm::convolution_direct,
        make_tensor_descriptor(true, type), layout, make_tensor_descriptor(false, result_type), strides,
        padding, padding, {}, true);
    require(static_cast<bool>(descriptor),
            "bf16 requires bfloat16 instructions, which this processor lacks; set `precision` to fp32");
    return descriptor;
  }

  dnnl::convolution_backward_data::primitive_desc make_backward_data_descriptor(
      const memory::desc& layout) const {
    return {engine,
            dnnl::algorithm::convolution_direct,
            make_tensor_descriptor(true, DataType::f32),
            layout,
            make_tensor_descriptor(false, type),
            strides,
            padding,
            padding,
            make_forward_descriptor(make_weights_descriptor(type, FormatTag::any), type)};
  }

  // Calls visitor(offset in the padded weights, offset in the unpadded weights) for the first tap of each
  // (output channel, input channel) pair.
  template <class Visitor>
  void for_each_kernel(Visitor visitor) const {
    Index padded_offset = 0;
    for (const Index output_offset : output_offsets) {
      for (const Index input_offset : input_offsets) {
        if (output_offset >= 0 && input_offset >= 0) visitor(padded_offset, output_offset + input_offset);
        padded_offset += convolution.get_tap_count();
      }
    }
  }

  memory materialize_memory(bool is_input, Prologues prologues, float* buffer) const {
    materialize_inputs(convolution.batch_size,
                       is_input ? convolution.input_shape : convolution.get_output_shape(), prologues,
                       use_bf16, buffer);
    return {make_tensor_descriptor(is_input, type), engine, buffer};
  }

  // oneDNN requires a primitive to be created on the thread that executes it.
  void execute_primitive(const dnnl::primitive_desc_base& descriptor,
                         const std::unordered_map<int, memory>& arguments) {
    run_on_openmp_thread([&, thread_count = get_thread_count()] {
      omp_set_num_threads(thread_count);
      dnnl::primitive(descriptor.get()).execute(stream, arguments);
      stream.wait();
    });
  }

  void reorder_memory(const memory& source, const memory& destination) {
    execute_primitive(dnnl::reorder::primitive_desc(source, destination),
                      {{DNNL_ARG_FROM, source}, {DNNL_ARG_TO, destination}});
  }
};

Index get_float_count(const memory::desc& descriptor) {
  return compute_pitch(ceil_div(static_cast<Index>(descriptor.get_size()), 4));
}

void pack_onednn_weights(const Convolution& convolution, Direction direction, const float* weights,
                         PackedWeights& packed_weights) {
  Problem problem{convolution};
  const memory::desc plain_layout = problem.make_weights_descriptor(DataType::f32, FormatTag::oidhw),
                     any_layout = problem.make_weights_descriptor(problem.type, FormatTag::any);
  Buffer<float> padded_weights(get_float_count(plain_layout), 0);
  problem.for_each_kernel([&](Index padded_offset, Index weight_offset) {
    std::copy_n(weights + weight_offset, convolution.get_tap_count(), padded_weights.data() + padded_offset);
  });
  const memory::desc layout = direction == Direction::forward
                                  ? problem.make_forward_descriptor(any_layout, DataType::f32).weights_desc()
                                  : problem.make_backward_data_descriptor(any_layout).weights_desc();
  packed_weights.values.resize(get_float_count(layout));
  packed_weights.layout = std::make_shared<memory::desc>(layout);
  problem.reorder_memory({plain_layout, problem.engine, padded_weights.data()},
                         {layout, problem.engine, packed_weights.values.data()});
}

void run_onednn_convolution(const Convolution& convolution, Direction direction, Prologues prologues,
                            const PackedWeights& weights, Epilogues epilogues, Scratch& scratch) {
  Problem problem{convolution};
  const bool is_forward = direction == Direction::forward;
  const auto& layout = *static_cast<const memory::desc*>(weights.layout.get());
  const memory::desc result_descriptor = problem.make_tensor_descriptor(!is_forward, DataType::f32);
  float* buffer =
      scratch.get_shared_buffer(get_float_count(result_descriptor) +
                                get_float_count(problem.make_tensor_descriptor(is_forward, problem.type)));
  const memory input = problem.materialize_memory(is_forward, prologues,
                                                  buffer + get_float_count(result_descriptor)),
               output(result_descriptor, problem.engine, buffer);
  const memory filter(layout, problem.engine, const_cast<float*>(weights.values.data()));
  if (is_forward) {
    problem.execute_primitive(problem.make_forward_descriptor(layout, DataType::f32),
                              {{DNNL_ARG_SRC, input}, {DNNL_ARG_WEIGHTS, filter}, {DNNL_ARG_DST, output}});
  } else {
    problem.execute_primitive(
        problem.make_backward_data_descriptor(layout),
        {{DNNL_ARG_DIFF_DST, input}, {DNNL_ARG_WEIGHTS, filter}, {DNNL_ARG_DIFF_SRC, output}});
  }
  add_terms(convolution.batch_size, is_forward ? convolution.get_output_shape() : convolution.input_shape,
            std::array{Prologue{buffer, get_total_pitch(epilogues)}}, 1, epilogues);
}

void compute_onednn_weight_gradient(const Convolution& convolution, Prologues inputs,
                                    const Prologue& output_gradient, float* gradient, Scratch& scratch) {
  Problem problem{convolution};
  const DataType type = problem.type;
  const dnnl::convolution_backward_weights::primitive_desc descriptor(
      problem.engine, dnnl::algorithm::convolution_direct, problem.make_tensor_descriptor(true, type),
      problem.make_weights_descriptor(DataType::f32, FormatTag::any),
      problem.make_tensor_descriptor(false, type), problem.strides, problem.padding, problem.padding,
      problem.make_forward_descriptor(problem.make_weights_descriptor(type, FormatTag::any), type));
  const memory::desc plain_layout = problem.make_weights_descriptor(DataType::f32, FormatTag::oidhw);
  const std::array sizes{get_float_count(plain_layout), get_float_count(descriptor.diff_weights_desc()),
                         get_float_count(descriptor.src_desc()), get_float_count(descriptor.diff_dst_desc())};
  float* padded_gradient = scratch.get_shared_buffer(std::reduce(sizes.begin(), sizes.end()));
  float *blocked_gradient = padded_gradient + sizes[0], *operand_buffer = blocked_gradient + sizes[1];
  const memory result(descriptor.diff_weights_desc(), problem.engine, blocked_gradient);
  problem.execute_primitive(
      descriptor, {{DNNL_ARG_SRC, problem.materialize_memory(true, inputs, operand_buffer)},
                   {DNNL_ARG_DIFF_DST,
                    problem.materialize_memory(false, {&output_gradient, 1}, operand_buffer + sizes[2])},
                   {DNNL_ARG_DIFF_WEIGHTS, result}});
  problem.reorder_memory(result, {plain_layout, problem.engine, padded_gradient});
  problem.for_each_kernel([&](Index padded_offset, Index weight_offset) {
    std::copy_n(padded_gradient + padded_offset, convolution.get_tap_count(), gradient + weight_offset);
  });
}

}  // namespace

NNUNET_PLUGIN(onednn, MethodTable){pack_onednn_weights, run_onednn_convolution,
                                   compute_onednn_weight_gradient};

}  // namespace nnunet
