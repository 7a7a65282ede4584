warmup_epochs: 50
