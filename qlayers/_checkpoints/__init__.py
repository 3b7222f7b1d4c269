"""Reads and writes checkpoints. Only `plan`, `loading` and `saving` meet a model: the rest is NumPy."""
