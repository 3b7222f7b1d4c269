"""The float linear layers that ours stand in for. Each framework lists them in `Models.linears`."""

from functools import cache
from typing import Any

from qlayers._framework.protocol import ForeignLinear, Models, Module, Tensor
from qlayers._weight.holder import WeightHolder


def qualified_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def described(models: Models, module: Module) -> ForeignLinear | None:
    """The row of the nearest class in the table, if the module is a float linear at all."""
    rows = (models.linears.get(qualified_name(kind)) for kind in type(module).__mro__)
    return None if isinstance(module, WeightHolder) else next((row for row in rows if row is not None), None)


def is_float_linear(models: Models, module: Module) -> bool:
    return described(models, module) is not None


def float_matrix(models: Models, linear: Module) -> Tensor:
    """Its weight, in the orientation of the framework's own linear layer."""
    row = described(models, linear)
    return linear.weight.T if row and row.transposed else linear.weight


def is_split(models: Models, linear: Module) -> bool:
    """Whether it holds only one rank's share of its weight."""
    row = described(models, linear)
    return bool(row and row.ranks and getattr(linear, row.ranks) > 1)


def has_own_forward(models: Models, linear: Module) -> bool:
    """Whether its class does something that the table does not vouch for."""
    return qualified_name(next(k for k in type(linear).__mro__ if "forward" in vars(k))) not in models.linears


def replacement_obstacle(models: Models, linear: Module) -> str | None:
    """Why no layer of ours can do what this float linear does, if none can."""
    if "forward" in vars(linear):
        return "its forward has been replaced"
    if has_own_forward(models, linear) and not isinstance(linear, models.linear_type):
        return "it has a forward of its own"
    return None


@cache
def keeping_forward(foreign: type, layer_type: type) -> type:
    """A class with a subclass's own methods. Its `super().forward` and its `weight` are the layer's."""

    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        return _reopen, (foreign, layer_type), self.__getstate__()

    return type(f"Quantized{foreign.__name__}", (foreign, layer_type), {"__reduce_ex__": __reduce_ex__})


def _reopen(foreign: type, layer_type: type) -> Module:
    """Pickles name this function, so it stays here."""
    return object.__new__(keeping_forward(foreign, layer_type))
