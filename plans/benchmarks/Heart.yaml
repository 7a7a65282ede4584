# The median case of the Medical Segmentation Decathlon's Heart task. The planned batch is
# 40 patches of 320x256 in 2D, or 2 of 80x192x160 in 3D.
dataset: 2
channels: 1
labels: 2
cases: 20
shape: [115, 320, 232]
spacing: [1.37, 1.25, 1.25]
# Seconds per epoch that nnU-Net v1 published: 2d, 3d_fullres, dummy and large.
published:
  DGX A100: [41.48, 46.22, 43.6, 111.64]
  RTX 2080 Ti: [86.1, 123.27, 116.36]
