loss: {smooth: 0}
