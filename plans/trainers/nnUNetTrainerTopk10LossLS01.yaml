inherits_from: nnUNetTrainerTopk10Loss
loss: {label_smoothing: 0.1}
