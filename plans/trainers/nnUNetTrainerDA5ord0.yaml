inherits_from: nnUNetTrainerDA5
augmentation: {nearest_images: true, nearest_labels: true}
