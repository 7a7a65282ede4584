optimizer: {name: adamw, amsgrad: true}
