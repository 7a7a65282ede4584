#include "cli/predict_command.h"

using namespace nnunet;

int main(int argc, char** argv) {
  Command command(
      "The same as nnunet_predict, which always streams, with the flags of nnU-Net's streaming predictor.");
  PredictCommand prediction(command);
  bool is_accepted_flag_set = false, use_logit_ring = false, force_trilinear = false;
  std::string slab_axis = "auto";
  command
      .add_option("--float32", is_accepted_flag_set,
                  "accepted; probabilities are always saved as float32 .npz")
      .add_option("--fp32_ring", is_accepted_flag_set, "accepted; tiles are always accumulated in fp32")
      .add_option("--fold_weights_on_device", is_accepted_flag_set,
                  "accepted; all folds always stay on the device")
      .add_option("--compile", is_accepted_flag_set, "accepted; the kernels are already compiled")
      .add_option("--logit_ring", use_logit_ring,
                  "not supported; the smaller of logits and features is accumulated")
      .add_option("--force_trilinear", force_trilinear,
                  "not supported; logits are resampled as the plans specify")
      .add_option("-slab_axis", slab_axis, "auto or 0; slabs always follow the plans' first axis");
  return command.run(argc, argv, [&](const Context& context) {
    require(!use_logit_ring, "--logit_ring is not supported");
    require(!force_trilinear, "--force_trilinear is not supported");
    require(slab_axis == "auto" || slab_axis == "0", "-slab_axis {} is not supported; expected auto or 0",
            slab_axis);
    prediction.run(context);
  });
}
