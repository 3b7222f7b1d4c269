"""`QuantizedWeight`: the ways in which it is held, its state dict and its pickle."""
