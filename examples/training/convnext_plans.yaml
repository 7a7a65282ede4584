# The default plans with the architecture that new_architecture.cpp registers.
base: nnUNetPlans
configurations:
  3d_fullres:
    architecture:
      network_class_name: ConvNeXtUNet
      arch_kwargs: {expansion: 2}
