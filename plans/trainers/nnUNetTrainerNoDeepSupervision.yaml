deep_supervision: false
