#include "architectures/registry.h"
#include "helpers/helpers.h"
#include "inference/sliding_window.h"

namespace nnunet {
namespace {

// With 11 classes the features are accumulated, and with 3 the logits.
TEST(HostTileAccumulator, RejectsNonFiniteLogitsOfAnyClass) {
  Random random{1};
  const Shape patch_shape{1, 8, 8}, shape{2, 9, 11};
  const Image image(1, shape, make_random_floats(compute_voxel_count(shape), random));
  for (const Index class_count : {3, 11}) {
    const Graph network = build_network({.stages = {{4, {1, 3, 3}, {1, 1, 1}}, {8, {1, 3, 3}, {1, 2, 2}}}}, 1,
                                        class_count, patch_shape);
    const Parameter& bias = network.parameters[network.nodes[network.outputs[0]].bias];
    for (const float value : {NAN, INFINITY, -INFINITY}) {
      Buffer<float> weights = make_random_floats(network.weight_count, random);
      weights[bias.offset + class_count - 1] = value;
      SlidingWindow window({.device = "cpu"}, network, 1);
      window.add_fold(weights);
      Session session;
      EXPECT_ERROR(window.predict_masks({}, session, image, {}, {}), "not finite");
    }
  }
}

}  // namespace
}  // namespace nnunet
