augmentation: {enabled: false}
mirror_axes: []
