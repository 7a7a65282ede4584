loss: {cross_entropy: 0}
