"""Reads other libraries' checkpoints. Only `plan` and `loading` meet a model: the rest is NumPy."""
