// Inference on one back end. An InferenceModel holds the weights, and each InferenceSession holds scratch
// memory. Sessions of one model may run concurrently; one session serves one thread at a time.
#pragma once

#include <memory>

#include "backends/tile_accumulator.h"
#include "graph/graph.h"
#include "tensor/tensor_view.h"

namespace nnunet {

class InferenceSession {
 public:
  InferenceSession() = default;
  InferenceSession(const InferenceSession&) = delete;
  InferenceSession& operator=(const InferenceSession&) = delete;
  virtual ~InferenceSession() = default;

  virtual Index get_batch_size() const = 0;  // the most patches that `run` accepts

  // `patches` and the returned logits of the first output are in host memory. The logits are valid until the
  // next call.
  virtual TensorView run(std::size_t weight_set_index, const TensorView& patches) = 0;

  // Returns an accumulator that keeps the image and its sums on this session's GPU, or null on a CPU. `depth`
  // is the slice count of its ring buffer. Throws OutOfGpuMemory.
  virtual std::unique_ptr<TileAccumulator> make_device_accumulator(const TileModel& /*model*/,
                                                                   const Image& /*image*/, Index /*depth*/,
                                                                   const DeviceOutputs& /*outputs*/) {
    return nullptr;
  }
};

// One graph with any number of weight sets, such as a model's folds.
class InferenceModel : public std::enable_shared_from_this<InferenceModel> {
 public:
  InferenceModel() = default;
  InferenceModel(const InferenceModel&) = delete;
  InferenceModel& operator=(const InferenceModel&) = delete;
  virtual ~InferenceModel() = default;

  // All calls must precede `make_session`. After them the model is immutable.
  virtual void add_weights(std::span<const float> weights) = 0;

  // The session shares ownership of this model.
  virtual std::unique_ptr<InferenceSession> make_session() const = 0;

  virtual Index get_max_batch_size() const = 0;  // of any session

  // Host memory.
  virtual Index estimate_weight_set_bytes() const = 0;
  virtual Index estimate_session_bytes() const = 0;
};

// Throws unless `patches` are at most `max_batch_size` inputs of `graph`, in host memory.
void validate_patches(const TensorView& patches, const Graph& graph, Index max_batch_size);

}  // namespace nnunet
