loss: {top_k_percent: 10}
