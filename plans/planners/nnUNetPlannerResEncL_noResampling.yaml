# Every case keeps its own spacing.
inherits_from: nnUNetPlannerResEncL
plans_name: nnUNetResEncUNetLPlans_noResampling
shares_data_with: ''
resampling:
  data: [no_resampling_hack, {}]
  seg: [no_resampling_hack, {}]
  probabilities: [no_resampling_hack, {}]
