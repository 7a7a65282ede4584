inherits_from: nnUNetTrainerVanillaAdam
optimizer: {learning_rate: 0.001}
