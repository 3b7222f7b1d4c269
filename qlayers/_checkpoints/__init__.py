"""Reads and writes checkpoints. Only `load/` and `save/` meet a model; the rest is NumPy."""
