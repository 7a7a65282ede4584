inherits_from: nnUNetTrainerAdam
optimizer: {learning_rate: 0.001}
