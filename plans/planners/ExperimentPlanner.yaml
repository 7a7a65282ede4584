# The default planner. Every other planner starts from these settings.
plans_name: nnUNetPlans
shares_data_with: null  # name of the plans whose preprocessed 2d and 3d_fullres cases are reused
gpu_memory_gb: 8

residual_encoder: false
base_features: 32
encoder_blocks: [2]  # per stage; the last entry repeats
decoder_convs: 2
min_feature_map_edge: 4

# A network with `budget` feature-map values per patch uses `budget_gb` of GPU memory at `budget_batch_size`.
# The patch size is reduced until a batch of `fit_batch_size` fits.
budget_gb: 8
2d: {budget: 85000000, budget_batch_size: 12, fit_batch_size: 2, max_features: 512}
3d: {budget: 560000000, budget_batch_size: 2, fit_batch_size: 2, max_features: 320}
min_batch_size: 2
max_dataset_covered: 0.05  # maximum fraction of the dataset's voxels in one batch
low_resolution_coverage: 0.25  # a cascade is planned if a patch covers less than this fraction of the median case

resampling:
  data: [resample_data_or_seg_to_shape, {is_seg: false, order: 3, order_z: 0, force_separate_z: null}]
  seg: [resample_data_or_seg_to_shape, {is_seg: true, order: 1, order_z: 0, force_separate_z: null}]
  probabilities: [resample_data_or_seg_to_shape, {is_seg: false, order: 1, order_z: 0, force_separate_z: null}]
