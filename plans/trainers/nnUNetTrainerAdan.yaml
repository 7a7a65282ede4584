optimizer: {name: adan}
