"""`QuantizedWeight`: the ways in which it is held, its state dict and its pickle."""

from qlayers._weight import engine, floats, stack  # noqa: F401  # the kinds that `build_weight` chooses from
