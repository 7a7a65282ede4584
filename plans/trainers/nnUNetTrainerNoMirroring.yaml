mirror_axes: []
