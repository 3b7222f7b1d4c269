"""Kernels that take memory and give memory. Private to qlayers, and free of any framework."""
