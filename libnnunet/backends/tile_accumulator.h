// The interface that accumulates the weighted network outputs of one image's tiles, on the host or a GPU.
#pragma once

#include <functional>

#include "backends/linear_sample.h"
#include "labels/label_scheme.h"

namespace nnunet {

// One network input: the tile that begins at `start`, mirrored along each axis whose `flip` is true.
struct TileTask {
  Shape start;
  std::array<bool, 3> flip;
};

// The parameters for accumulating the outputs of a model's folds.
struct TileModel {
  Shape patch_shape;
  Index class_count, fold_count;
  // The segmentation head is linear. So if all folds together have fewer features than there are classes, the
  // features are accumulated instead of the logits, and the heads are applied afterwards.
  bool accumulates_features;
  Index output_channel_count;  // channels that the network returns: features or classes
  // (fold, feature, class), then one bias per class. Scaled so that it averages the folds.
  std::vector<float> deferred_head_weights;
  Image tile_weights;  // the Gaussian weight of each voxel of a tile
  // The softmax of each output is accumulated, on the host only. The final "logits" are then probabilities.
  bool averages_probabilities = false;

  Index get_accumulated_channel_count() const {
    return output_channel_count * (accumulates_features ? fold_count : 1);
  }
};

// Receives the final logits of slice `z`, in the layout (y, x, class).
using SliceCallback = std::function<void(Index z, std::span<const float> logits)>;

// For each axis, the input samples of each output index.
using LinearResampling = std::array<std::vector<LinearSample>, 3>;

// The results requested from a GPU: one mask per resampling, a callback for each slice of logits, or both.
struct DeviceOutputs {
  SliceCallback on_slice;
  const LabelScheme* labels = nullptr;
  std::vector<LinearResampling> mask_resamplings;
};

class TileAccumulator {
 public:
  TileAccumulator() = default;
  TileAccumulator(const TileAccumulator&) = delete;
  TileAccumulator& operator=(const TileAccumulator&) = delete;
  virtual ~TileAccumulator() = default;

  // Copies the tiles of `tasks` from the image into the network's input batch.
  virtual void extract_tiles(std::span<const TileTask> tasks) = 0;
  // Runs `fold` on the batch and adds its outputs. `tasks` must be those of the last extract_tiles call.
  virtual void accumulate_fold(std::span<const TileTask> tasks, Index fold) = 0;
  // Computes and exports the logits of all slices before `z`. No later tile may overlap them.
  virtual void finalize_slices_before(Index z) = 0;
  // Returns one mask per requested resampling. Call it after finalizing all slices.
  virtual std::vector<Mask> take_masks() = 0;
};

inline constexpr const char* kNonFiniteOutputMessage =
    "the network's output is not finite (NaN or infinity); the image intensities are far outside the "
    "training range";

}  // namespace nnunet
