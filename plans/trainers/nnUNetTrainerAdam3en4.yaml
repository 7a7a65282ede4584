inherits_from: nnUNetTrainerAdam
optimizer: {learning_rate: 0.0003}
