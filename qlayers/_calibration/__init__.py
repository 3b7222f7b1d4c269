"""Calibration: statistics of what a model feeds each layer, and the solver that rounds weights to suit."""
