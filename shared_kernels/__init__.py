"""Kernels that take memory and give memory. Private to qlayers, and free of any framework."""

from shared_kernels import forking as forking  # Its hook must precede every lazy import.
