# Five epochs, of which the fastest is reported.
epochs: 5
benchmark: true
