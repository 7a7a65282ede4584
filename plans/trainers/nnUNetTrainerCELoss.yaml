loss: {dice: 0}
