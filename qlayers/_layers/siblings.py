"""Linears whose weights are joined share one product, for the length of their parent's call."""

import threading
from collections.abc import Sequence
from typing import Any

from qlayers._framework.protocol import Models, Module, Tensor
from qlayers._layers.deferred import Deferred
from qlayers._weight.joined import JoinedRows


class _SharedProduct:
    """The results that siblings are yet to ask for, and the state of all that they came from."""

    def __init__(self, layers: Sequence[Module], x: Any, y: Tensor) -> None:
        self._modes, self._x, self._revision = layers[0]._modes, x, layers[0]._weight._revision
        given = () if isinstance(x, Deferred) else x if isinstance(x, tuple) else (x,)
        self._marks = [
            (one, self._modes.watch(one))
            for one in given
            if isinstance(one, layers[0]._framework.tensor_type)
        ]
        self.waiting, start = {}, 0
        for place, layer in enumerate(layers):
            bias, stop = layer._parameters["bias"], start + layer._weight.out_features
            self.waiting[place] = y[..., start:stop], bias, None if bias is None else self._modes.mark(bias)
            start = stop

    def serves(self, layer: Module, place: int, x: Any) -> bool:
        if x is not self._x or place not in self.waiting or layer._weight._revision is not self._revision:
            return False
        _, bias, bias_mark = self.waiting[place]
        for tensor, mark in self._marks if bias is None else [*self._marks, (bias, bias_mark)]:
            if self._modes.mark(tensor) != mark:
                return False
        return layer._parameters["bias"] is bias

    def close(self) -> None:
        for tensor, _ in self._marks:
            self._modes.unwatch(tensor)


class Siblings:
    """It refers to no layer between calls, so a dropped model is freed at once."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self._weights, self._call = tuple(weights), threading.local()

    def enter(self, layers: Sequence[Module]) -> None:
        self._call.layers, self._call.shared = layers, None

    def leave(self) -> None:
        self._drop_shared()
        self._call.layers = None

    def _drop_shared(self) -> None:
        if (shared := getattr(self._call, "shared", None)) is not None:
            shared.close()
        self._call.shared = None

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
        if (layers := getattr(self._call, "layers", None)) is None:
            return None
        if isinstance(x, Deferred) and x._result is not None:
            x = x._result
        shared, place = self._call.shared, [one is layer for one in layers].index(True)
        if shared is None or not shared.serves(layer, place, x):
            self._drop_shared()
            if not self.are_joined(layers):
                return None
            shared = self._call.shared = _SharedProduct(layers, x, layer._joined_product(x, layers, None))
        own = shared.waiting.pop(place)[0]
        if not shared.waiting:
            self._drop_shared()
        # Autograd would take a change to one view for a change to all.
        return own.clone() if layer._framework.needs_gradient(own, None) else own


def is_bare(models: Models, module: Module) -> bool:
    """Whether a call of it runs its class's `forward` and nothing else."""
    return "forward" not in module.__dict__ and not models.is_hooked(module)
