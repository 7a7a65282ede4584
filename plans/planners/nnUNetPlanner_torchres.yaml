# Linear resampling.
plans_name: nnUNetPlans_torchres
resampling:
  data: [resample_torch_fornnunet, {is_seg: false, force_separate_z: false, memefficient_seg_resampling: false}]
  seg: [resample_torch_fornnunet, {is_seg: true, force_separate_z: false, memefficient_seg_resampling: false}]
  probabilities: [resample_torch_fornnunet, {is_seg: false, force_separate_z: false, memefficient_seg_resampling: false}]
