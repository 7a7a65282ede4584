inherits_from: nnUNetTrainer_onlyMirror01
loss: {smooth: 0}
