augmentation: {nearest_labels: true}
