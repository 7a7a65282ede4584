inherits_from: nnUNetTrainer_onlyMirror01
epochs: 1500
