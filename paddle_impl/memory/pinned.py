"""Takes inputs that are still in pinned memory to where a call computes."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from paddle import Tensor, nn
from paddle.base import framework

from paddle_impl.memory.places import is_pinned, transfer
from qlayers._weight.weight import QuantizedWeight

Function = TypeVar("Function", bound=Callable[..., Any])


def unpinning(function: Function) -> Function:
    """A `DataLoader` leaves batches in pinned memory. They join the other operands, or the current device."""

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if any(map(is_pinned, given := [*arguments, *options.values()])):
            tensors = [*held_tensors(given), *(one for one in given if isinstance(one, Tensor))]
            places = (tensor.place for tensor in tensors if not is_pinned(tensor))
            place = next(places, framework._current_expected_place_())
            arguments = _unpinned(arguments, place)
            options = {name: _unpinned(value, place) for name, value in options.items()}
        return function(*arguments, **options)

    return cast(Function, call)


def held_tensors(arguments: list[Any]) -> list[Tensor]:
    """The parameters of the layer or weight among a call's arguments."""
    layers = [given.parameters() for given in arguments if isinstance(given, nn.Layer)]
    weights = [given._operands for given in arguments if isinstance(given, QuantizedWeight)]
    return [tensor for tensors in (*layers, *weights) for tensor in tensors]


def _unpinned(given: Any, place: Any) -> Any:
    if not is_pinned(given):
        return given
    return transfer(given, place) if isinstance(given, Tensor) else tuple(_unpinned(g, place) for g in given)
