// The factories of the CUDA back end's inference and training sessions, and of its tile accumulator.
#pragma once

#include "backends/cuda/executor.h"

namespace nnunet::cuda {

std::shared_ptr<InferenceModel> make_inference_model(const ExecutionConfig& execution, const Graph& graph);
std::unique_ptr<TrainingSession> make_training_session(const ExecutionConfig& execution,
                                                       const TrainingConfig& config, TrainingState state);

// An inference session's patches and logits in device memory.
struct DeviceNetwork {
  Device device;
  const CudaExecutor& executor;
  float* patches;
  // Enqueues a pass from `patches` to the executor's logits. These exclude the head's bias, which it returns.
  std::function<const float*(std::size_t weight_set_index)> forward;
};

std::unique_ptr<TileAccumulator> make_tile_accumulator(DeviceNetwork network, const TileModel& model,
                                                       const Image& image, Index depth,
                                                       const DeviceOutputs& outputs);

}  // namespace nnunet::cuda
