"""A block that `fuse` has changed. It keeps its own forward, unless that is just a gated MLP's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from qlayers._framework.modes import Modes
from qlayers._framework.protocol import Models, Module
from qlayers._fusion.deferrals import Deferrals
from qlayers._fusion.overrides import Children, Override
from qlayers._layers.siblings import Siblings
from qlayers._models.quantize import modules_of
from qlayers._weight.joined import join
from shared_kernels.epilogue import Gate, GateFunction


class ProvenMLP(NamedTuple):
    """A module that computes `down(activation(gate(x)) * up(x))` in evaluation mode."""

    gate: Module
    up: Module
    down: Module
    activation: GateFunction


class Fusion(Override):
    """What a block knows of its joined linears, and of the results that may wait in it."""

    def __init__(
        self, models: Models, block: Module, groups: Sequence[Sequence[Module]], mlp: ProvenMLP | None
    ) -> None:
        super().__init__(models)
        self._mlp = mlp
        self._groups = [(tuple(layers), Siblings([layer._weight for layer in layers])) for layers in groups]
        self.deferrals: Deferrals | None = None
        self.watch(block, [], [])

    def watch(self, block: Module, holders: Sequence[Module], linears: Sequence[Module]) -> None:
        """Notes the block's children and those of its linears' `holders`, which waiting results pass."""
        self._children, self._passed = Children(self._models, block), [*holders, *linears]
        self._inner = [(holder, Children(self._models, holder)) for holder in holders]

    def install(self, block: Module) -> None:
        super().install(block)
        for layers, siblings in self._groups:
            join([layer._weight for layer in layers], gated=self._mlp is not None)
            for layer in layers:
                layer._register_weight()
                vars(layer)["_siblings"] = siblings

    def _holds(self) -> bool:
        return all(siblings.are_joined(layers) for layers, siblings in self._groups)

    def renew(self, block: Module) -> None:
        """Undoes all but joined linears, and those too once they were moved, requantized or replaced."""
        if self.deferrals is not None:
            self.deferrals.remove()
            self.deferrals, self._inner, self._passed = None, [], []
        inside = set(modules_of(self._models, block))
        is_whole = all(inside.issuperset(layers) for layers, _ in self._groups)
        if not (self._groups and self._holds() and is_whole and not self._is_changed):
            for _, siblings in self._groups:
                siblings.separate()
            self.remove(block)

    def note(self, name: str, value: Any) -> None:
        if self._mlp:
            super().note(name, value)

    def gates(self) -> dict[Module, Gate]:
        return {self._mlp.gate: Gate(self._mlp.activation)} if self._mlp else {}

    def run(self, block: Module, forward: Callable[..., Any], arguments: Any, options: Any) -> Any:
        if (
            self._mlp is not None
            and len(arguments) == 1
            and not options
            and forward is self._tried_forward
            and self._is_as_proven(block)
            and self._holds()
        ):
            gate, up, down, activation = self._mlp
            return down(gate._joined_product(arguments[0], (gate, up), activation))
        try:
            for layers, siblings in self._groups:
                siblings.enter(layers)
            if self.deferrals is not None and self._may_defer(block, self.deferrals.scope.modes):
                return self.deferrals.scope.run(partial(forward, block, *arguments, **options))
            return forward(block, *arguments, **options)
        finally:
            for _, siblings in self._groups:
                siblings.leave()

    def _may_defer(self, block: Module, modes: Modes) -> bool:
        """A child's own graph could not check the versions of what waits."""
        return self._is_as_proven(block) and not any(modes.is_compiled_alone(one) for one in self._passed)

    def _is_as_proven(self, block: Module) -> bool:
        if self._is_changed or not self._children.are_as_tried(block):
            return False
        return all(children.are_as_tried(holder) for holder, children in self._inner)


def is_fused(module: Module) -> bool:
    return isinstance(vars(module).get("_fusion"), Fusion)
