mirror_axes: [0, 1]
