"""Finds the modules of a model whose linears could share a launch, and joins those that a trial proves."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from qlayers._calibration.calls import Batch, evaluating, intercepting
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Module, some_of
from qlayers._fusion.blocks import Fusion, ProvenMLP, is_fused
from qlayers._fusion.trials import LEADING, Groups, prove_mlp, random_input, sharing_inputs, takes_slices
from qlayers._layers.linear import LinearMixin
from qlayers._models.quantize import check_module, modules_of
from qlayers._weight.joined import join_key, join_obstacle
from qlayers._weight.weight import EngineWeight


def fuse(layer_type: type[LinearMixin], model: Module, example: Any) -> None:
    check_module(layer_type, model)
    modules = list(modules_of(layer_type._models, model))
    for block in filter(is_fused, modules):
        if not block._fusion.is_current(block):
            block._fusion.remove(block)
    survey = _Survey(layer_type, model)
    with evaluating(modules), layer_type._modes.inference()():
        survey.run(example)
    for block, (groups, mlp) in survey.proven.items():
        if groups := [part for layers in groups for part in survey.joinable(layers)]:
            Fusion(layer_type._models, block, groups, mlp).install(block)
    for reason, paths in survey.left.items():
        warnings.warn(f"fuse leaves {some_of(paths)}: {reason}", stacklevel=3)


def _is_invariant(layer: Module) -> bool:
    return isinstance(layer._weight, EngineWeight) and layer._weight._engine.matrix.invariant


class _Survey:
    def __init__(self, layer_type: type[LinearMixin], model: Module) -> None:
        self._layer_type, self._model = layer_type, model
        self._paths: dict[Module, str] = {}
        self._waiting: dict[
            Module, list[Module]
        ] = {}  # the blocks that are yet to be tried, with their linears
        self.proven: dict[Module, tuple[Groups, ProvenMLP | None]] = {}
        self.left: dict[str, list[str]] = defaultdict(list)
        self._uses: Counter[object] = Counter()  # of each weight
        self._visit(model, "")

    def _visit(self, module: Module, path: str) -> None:
        if module in self._paths:
            return
        models, self._paths[module] = self._layer_type._models, path or "the model"
        children = dict(models.children(module))
        linears = list(dict.fromkeys(child for child in children.values() if type(child) is self._layer_type))
        self._uses.update(child._weight for child in children.values() if isinstance(child, LinearMixin))
        is_container = type(module).forward is models.module_type.forward  # type: ignore[attr-defined]
        if len({layer.in_features for layer in linears}) < len(linears) and not (
            is_container or is_fused(module)
        ):
            if any("forward" in vars(one) for one in (module, *linears)):
                self._leave(module, "its forward has been replaced, as offloading does")
            else:
                self._waiting[module] = linears
        for name, child in children.items():
            self._visit(child, f"{path}.{name}" if path else name)

    def _leave(self, module: Module, reason: str) -> None:
        self.left[reason].append(self._paths[module])

    def run(self, example: Any) -> None:
        for block, linears in list(self._waiting.items()):
            # Training takes the block's own forward, whose bits a batch-invariant rollout must have.
            if not any(map(_is_invariant, linears)) and (mlp := prove_mlp(block, linears)):
                self.proven[block] = [[mlp.gate, mlp.up]], mlp
                del self._waiting[block]
        if not self._waiting:
            return
        with intercepting(list(self._waiting), self._observe):
            if example is not None:
                Batch(self._layer_type._framework, example).feed(self._model)
            for guess in self._guesses() if example is None else ():
                with suppress(Exception):  # A wrong guess only proves nothing.
                    guess()
        for block in self._waiting:
            self._leave(block, "no trial reached it; give fuse an example of the model's input")

    def _guesses(self) -> Iterator[Callable[[], object]]:
        """Tokens for the model, then floats for it, and for each block that is still to be tried."""
        framework, model = self._layer_type._framework, self._model
        linears = [module for module in self._paths if type(module) is self._layer_type]
        if any(isinstance(module, framework.library.nn.Embedding) for module in self._paths):
            tokens = to_tensor(
                framework, np.arange(np.prod(LEADING)).reshape(LEADING) % 2, linears[0]._device
            )
            yield partial(model, tokens)
            if self._waiting:
                yield partial(model, input_ids=tokens, decoder_input_ids=tokens)
        for block, own in [(model, linears[:1]), *self._waiting.items()]:
            if block in self._waiting or (block is model and self._waiting):
                yield partial(block, random_input(own))

    def _observe(self, block: Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        call = partial(forward, *arguments, **options)
        if (linears := self._waiting.get(block)) is None:
            return call()
        result, groups = sharing_inputs(linears, call)
        del self._waiting[block]
        if groups and takes_slices([layer for layers in groups for layer in layers], call, result):
            self.proven[block] = groups, None
        elif groups:
            self._leave(block, "it does not compute the same when its linears return slices of one tensor")
        return result

    def joinable(self, layers: list[Module]) -> Groups:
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
