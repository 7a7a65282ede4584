inherits_from: nnUNetTrainer_DASegOrd0
mirror_axes: []
