inherits_from: nnUNetTrainerAdan
schedule: cosine
