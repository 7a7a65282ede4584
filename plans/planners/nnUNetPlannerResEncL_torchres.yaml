# Linear resampling.
inherits_from: nnUNetPlannerResEncL
plans_name: nnUNetResEncUNetLPlans_torchres
shares_data_with: ''
resampling:
  data: [resample_torch_fornnunet, {is_seg: false, force_separate_z: false, memefficient_seg_resampling: false}]
  seg: [resample_torch_fornnunet, {is_seg: true, force_separate_z: false, memefficient_seg_resampling: false}]
  probabilities: [resample_torch_fornnunet, {is_seg: false, force_separate_z: false, memefficient_seg_resampling: false}]
