# The median case of the Medical Segmentation Decathlon's Hippocampus task. The planned batch is
# 366 patches of 56x40 in 2D, or 9 of 40x56x40 in 3D.
dataset: 4
channels: 1
labels: 3
cases: 260
shape: [36, 50, 35]
spacing: [1, 1, 1]
