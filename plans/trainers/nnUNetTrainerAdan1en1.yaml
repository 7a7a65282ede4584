inherits_from: nnUNetTrainerAdan
optimizer: {learning_rate: 0.1}
