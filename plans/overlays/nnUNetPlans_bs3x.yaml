# The default plans with three times the batch size.
base: nnUNetPlans
batch_size_factor: 3
