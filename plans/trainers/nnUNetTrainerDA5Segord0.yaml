inherits_from: nnUNetTrainerDA5
augmentation: {nearest_labels: true}
