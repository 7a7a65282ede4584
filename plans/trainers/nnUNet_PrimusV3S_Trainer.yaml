inherits_from: nnUNetTrainer_warmup
network: PrimusV3S
deep_supervision: false
optimizer: {name: adamw, learning_rate: 0.0003, betas: [0.9, 0.98], weight_decay: 0.05, max_gradient_norm: 1}
