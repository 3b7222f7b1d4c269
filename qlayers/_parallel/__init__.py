"""Tensor-parallel layers: who holds what, how it is loaded, and what the ranks exchange."""
