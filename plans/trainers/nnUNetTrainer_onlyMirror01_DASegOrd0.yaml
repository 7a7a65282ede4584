inherits_from: nnUNetTrainer_onlyMirror01
augmentation: {nearest_labels: true}
