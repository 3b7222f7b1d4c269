"""Finds the modules of a model whose linears could share a launch, and joins those that a trial proves."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from qlayers._framework.protocol import Module
from qlayers._fusion.blocks import Fusion, ProvenMLP, is_fused
from qlayers._fusion.survey import Survey
from qlayers._fusion.trials import Groups, prove_mlp, sharing_inputs, takes_slices
from qlayers._layers.linear import LinearMixin
from qlayers._weight.joined import join_key, join_obstacle


class JoinSurvey(Survey):
    def __init__(self, layer_type: type[LinearMixin], model: Module) -> None:
        super().__init__(layer_type, model)
        self._proven: dict[Module, tuple[Groups, ProvenMLP | None]] = {}
        children = (child for module in self._paths for _, child in self._models.children(module))
        self._uses = Counter(child._weight for child in children if isinstance(child, LinearMixin))

    def _consider(self, module: Module) -> None:
        children = (child for _, child in self._models.children(module))
        linears = list(dict.fromkeys(child for child in children if type(child) is self._layer_type))
        if len({layer.in_features for layer in linears}) == len(linears) or is_fused(module):
            return
        if any("forward" in vars(one) for one in (module, *linears)):
            self._leave(module, "its forward has been replaced, as offloading does")
        # Training takes the block's own forward, whose bits a batch-invariant rollout must have.
        elif not any(layer._weight._is_invariant for layer in linears) and (
            mlp := prove_mlp(module, linears)
        ):
            self._proven[module] = [[mlp.gate, mlp.up]], mlp
        else:
            self._waiting[module] = linears

    def _try(self, block: Module, linears: list[Module], call: Callable[[], Any]) -> Any:
        result, groups = sharing_inputs(linears, call)
        if groups and takes_slices([layer for layers in groups for layer in layers], call, result):
            self._proven[block] = groups, None
        elif groups:
            self._leave(block, "it does not compute the same when its linears return slices of one tensor")
        return result

    def install(self) -> None:
        for block, (groups, mlp) in self._proven.items():
            if groups := [part for layers in groups for part in self._joinable(layers)]:
                Fusion(self._models, block, groups, mlp).install(block)

    def _joinable(self, layers: list[Module]) -> Groups:
        """Those of them that can be one matrix."""
        kinds = defaultdict(list)
        for layer in layers:
            is_shared = self._uses[layer._weight] > 1
            if obstacle := "its weight is another layer's too" if is_shared else join_obstacle(layer._weight):
                self._leave(layer, obstacle)
            else:
                kinds[join_key(layer._weight), layer._input_dtype].append(layer)
        for first, *others in kinds.values():
            if not others:
                self._leave(first, "no other linear with its input has its scheme")
        return [alike for alike in kinds.values() if alike[1:]]
