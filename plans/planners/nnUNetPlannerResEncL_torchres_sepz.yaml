# Linear resampling, but nearest-neighbour across thick slices.
inherits_from: nnUNetPlannerResEncL
plans_name: nnUNetResEncUNetLPlans_torchres_sepz
shares_data_with: ''
resampling:
  data: [resample_torch_fornnunet, {is_seg: false, force_separate_z: null, memefficient_seg_resampling: false, separate_z_anisotropy_threshold: 3}]
  seg: [resample_torch_fornnunet, {is_seg: true, force_separate_z: null, memefficient_seg_resampling: false, separate_z_anisotropy_threshold: 3}]
  probabilities: [resample_torch_fornnunet, {is_seg: false, force_separate_z: null, memefficient_seg_resampling: false, separate_z_anisotropy_threshold: 3}]
