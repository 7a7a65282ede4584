optimizer: {name: adam}
