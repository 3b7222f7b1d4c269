"""A module whose linears were joined. It keeps its own forward, unless that is just a gated MLP's."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from inspect import signature
from typing import Any, NamedTuple

from qlayers._framework.protocol import Models, Module
from qlayers._layers.siblings import Siblings, is_bare
from qlayers._models.quantize import modules_of
from qlayers._weight.joined import join
from shared_kernels.epilogue import Gate, GateFunction


class ProvenMLP(NamedTuple):
    """A module that computes `down(activation(gate(x)) * up(x))` in evaluation mode."""

    gate: Module
    up: Module
    down: Module
    activation: GateFunction


class Fusion:
    """What a block knows of its joined linears."""

    def __init__(
        self, models: Models, block: Module, groups: Sequence[Sequence[Module]], mlp: ProvenMLP | None
    ) -> None:
        self._models, self.mlp = models, mlp
        self._children = [(child, type(child)) for _, child in models.children(block)]
        self._is_changed = False
        self._bookkeeping = _framework_attributes(models.module_type)  # now, as Dynamo cannot trace `dir`
        self._groups = [(tuple(layers), Siblings([layer._weight for layer in layers])) for layers in groups]

    def install(self, block: Module) -> None:
        block.__dict__["_fusion"], block.__class__ = self, _fused_class(block.__class__)
        for layers, siblings in self._groups:
            join([layer._weight for layer in layers], gated=self.mlp is not None)
            for layer in layers:
                layer._register_weight()
                vars(layer)["_siblings"] = siblings

    def _holds(self) -> bool:
        return all(siblings.are_joined(layers) for layers, siblings in self._groups)

    def is_current(self, block: Module) -> bool:
        """False once the block has been moved, reloaded in another scheme, or given other parts."""
        inside = set(modules_of(self._models, block))
        is_whole = all(inside.issuperset(layers) for layers, _ in self._groups)
        return self._holds() and is_whole and not self._is_changed

    def note(self, name: str, value: Any) -> None:
        """An attribute may steer the block's forward. Its children and its mode are checked at each call."""
        if self.mlp and not (isinstance(value, self._models.module_type) or name in self._bookkeeping):
            self._is_changed = True

    def remove(self, block: Module) -> None:
        for _, siblings in self._groups:
            siblings.separate()
        block.__class__ = type(block).__base__
        del block.__dict__["_fusion"]

    def run(self, block: Module, forward: Callable[..., Any], arguments: Any, options: Any) -> Any:
        if self.mlp is not None and len(arguments) == 1 and not options and self._is_as_proven(block):
            gate, up, down, activation = self.mlp
            return down(gate._joined_product(arguments[0], (gate, up), activation))
        try:
            for layers, siblings in self._groups:
                siblings.enter(layers)
            return forward(block, *arguments, **options)
        finally:
            for _, siblings in self._groups:
                siblings.leave()

    def _is_as_proven(self, block: Module) -> bool:
        """An adapter or a hook must see what it is there for, and training may bring dropout."""
        children = [child for _, child in self._models.children(block)]
        if block.training or self._is_changed or len(children) != len(self._children):
            return False
        for child, (known, kind) in zip(children, self._children, strict=True):
            if child is not known or type(child) is not kind or child.training:
                return False
            if not is_bare(self._models, child):
                return False
        return self._holds()


@cache
def _framework_attributes(module_type: type) -> frozenset[str]:
    return frozenset([*dir(module_type()), "_is_hf_initialized"]) - {"forward"}


def is_fused(module: Module) -> bool:
    return "_fusion" in vars(module)


@cache
def _fused_class(plain: Any) -> type:
    """It goes by the plain class's name, which libraries read. Copies and pickles are of the plain class."""

    @wraps(plain.forward)
    def forward(self: Module, *arguments: Any, **options: Any) -> Any:
        return self._fusion.run(self, plain.forward, arguments, options)

    vars(forward)["__signature__"] = signature(plain.forward)  # Paddle does not look behind `wraps`.

    def gates(self: Module) -> dict[Module, Gate]:
        mlp = self._fusion.mlp
        return {mlp.gate: Gate(mlp.activation)} if mlp else {}

    def __setattr__(self: Module, name: str, value: Any) -> None:
        self._fusion.note(name, value)
        plain.__setattr__(self, name, value)

    def __reduce_ex__(self: Module, protocol: int) -> tuple[Any, ...]:
        state = {name: value for name, value in self.__getstate__().items() if name != "_fusion"}
        return object.__new__, (plain,), state

    special = {"__setattr__": __setattr__, "__reduce_ex__": __reduce_ex__}
    members = {"forward": forward, "_qlayers_gates": gates, **special}
    names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__, "__doc__": plain.__doc__}
    return type(plain)(plain.__name__, (plain,), members | names)
