# The median case of the Medical Segmentation Decathlon's Prostate task. The planned batch is
# 32 patches of 320x320 in 2D, or 2 of 20x320x256 in 3D.
dataset: 5
channels: 2
labels: 3
cases: 32
shape: [20, 320, 319]
spacing: [3.6, 0.625, 0.625]
# Seconds per epoch that nnU-Net v1 published: 2d, 3d_fullres, dummy and large.
published:
  DGX A100: [37.07, 41.92, 39.56, 102.75]
  RTX 2080 Ti: [88.54, 109.78, 101.75]
