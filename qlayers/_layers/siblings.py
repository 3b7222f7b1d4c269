"""Linears whose weights are joined share one product, for the length of their parent's call."""

import threading
from collections.abc import Sequence
from typing import Any

from qlayers._framework.protocol import Models, Module, Tensor
from qlayers._layers.deferred import Deferred
from qlayers._weight.joined import JoinedRows


class Siblings:
    """It refers to no layer between calls, so a dropped model is freed at once."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self._weights, self._call = tuple(weights), threading.local()

    def enter(self, layers: Sequence[Module]) -> None:
        self._call.state = layers, None, None, {}

    def leave(self) -> None:
        self._call.state = None

    def are_joined(self, layers: Sequence[Module]) -> bool:
        """If one has taken another weight or dtype, the rest get their own memory back."""
        dtype, holds = layers[0]._input_dtype, True
        for layer, weight in zip(layers, self._weights, strict=True):
            holds &= layer._weight is weight and type(weight) is JoinedRows and layer._input_dtype == dtype
        if not holds and not layers[0]._modes.tracing():
            self.separate()
        return holds

    def separate(self) -> None:
        for weight in self._weights:
            if type(weight) is JoinedRows:
                weight._separate()
        self._weights = (None,) * len(self._weights)

    def product(self, layer: Module, x: Tensor) -> Tensor | None:
        """None outside the parent's call, where x could change between one layer and the next."""
        if (state := getattr(self._call, "state", None)) is None:
            return None
        layers, seen, seen_version, waiting = state
        if isinstance(x, Deferred) and x._result is not None:
            x = x._result
        version = layer._modes.version(x) if isinstance(x, layer._framework.tensor_type) else None
        place = [one is layer for one in layers].index(True)
        if x is not seen or version != seen_version or place not in waiting:
            if not self.are_joined(layers):
                return None
            y, waiting, start = layer._joined_product(x, layers, None), {}, 0
            for index, one in enumerate(layers):
                waiting[index] = y[..., start : start + one._weight.out_features]
                start += one._weight.out_features
            self._call.state = layers, x, version, waiting
        own = waiting.pop(place)
        # Autograd would take a change to one view for a change to all.
        return own.clone() if layer._framework.needs_gradient(own, None) else own


def is_bare(models: Models, module: Module) -> bool:
    """Whether a call of it runs its class's `forward` and nothing else."""
    return "forward" not in module.__dict__ and not models.obstacle(module)
