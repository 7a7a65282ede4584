# The median case of the Medical Segmentation Decathlon's Liver task. The planned batch is
# 12 patches of 512x512 in 2D, or 2 of 128x128x128 in 3D.
dataset: 3
channels: 1
labels: 3
cases: 131
shape: [482, 512, 512]
spacing: [1, 0.7676, 0.7676]
# Seconds per epoch that nnU-Net v1 published: 2d, 3d_fullres, dummy and large.
published:
  DGX A100: [39.26, 39.67, 37.71, 97.85]
  RTX 2080 Ti: [86.37, 94.16, 86.8]
