loss: {dice: 0, top_k_percent: 10}
