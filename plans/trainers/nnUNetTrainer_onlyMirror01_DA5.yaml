inherits_from: nnUNetTrainerDA5
mirror_axes: [0, 1]
