"""Matches a model with a checkpoint, and finds every fault while the model is still untouched."""

import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from qlayers._checkpoints.checkpoint import Checkpoint
from qlayers._checkpoints.stored import FLOATS, StoredLinear
from qlayers._framework import Device, Models, Module, Tensor
from qlayers._layer import LinearMixin, check_bias
from qlayers._model import Place, swap_obstacle
from qlayers._stamp import STAMP
from qlayers._weight import NAMES, Recipe
from shared_kernels.formats import FLOAT_DTYPES

Sharers = list[tuple[Place, Module]]  # linears with one weight between them
_KV_SCALES = "k_scale", "v_scale", "kv_scale"


class Swap(NamedTuple):
    sharers: Sharers
    stored: StoredLinear
    recipe: Recipe
    device: Device


class Copy(NamedTuple):
    name: str
    target: Tensor
    transposed: bool


class Plan:
    """Only `swaps` refers to the float weights that are replaced, so each goes when its swap does."""

    def __init__(self, layer_type: type[LinearMixin], model: Module, checkpoint: Checkpoint) -> None:
        self._layer_type, self._framework, self._models = (
            layer_type,
            layer_type._framework,
            layer_type._models,
        )
        self._checkpoint, self._tensors = checkpoint, checkpoint.tensors
        self._used: set[str] = set()
        state = tensors_of(layer_type, model, "load into")
        modules = list(walk(self._models, model, ""))
        linears = [pair for pair in modules if isinstance(pair[1], (self._models.linear_type, layer_type))]
        self.swaps = deque(filter(None, map(self._plan_swap, self._by_weight(linears))))
        swapped = {place.path for swap in self.swaps for place, _ in swap.sharers}
        replaced = {f"{path}.{name}" for path in swapped for name in (*NAMES, STAMP)}
        differ = self._framework.transposed != checkpoint.transposed
        transposed = {f"{place.path}.weight" for place, _ in linears if differ}
        copies = [Copy(name, t, name in transposed) for name, t in state.items() if name not in replaced]
        self.copies = [self._choose_copy(tied) for tied in self._by_memory(copies)]
        self.users = Counter(self._models.address(copy.target) for copy in copies)
        self._check_unused({place.path for place, _ in linears}, {place.path for place, _ in modules})

    def _by_weight(self, linears: Sharers) -> list[Sharers]:
        groups = defaultdict(list)
        for place, linear in linears:
            ours = isinstance(linear, LinearMixin)
            key = id(linear._weight) if ours else self._models.address(linear.weight)
            groups[key].append((place, linear))
        return list(groups.values())

    def _by_memory(self, copies: list[Copy]) -> list[list[Copy]]:
        groups = defaultdict(list)
        for copy in copies:
            groups[self._models.address(copy.target) or copy.name, prod(copy.target.shape)].append(copy)
        return list(groups.values())

    def _plan_swap(self, sharers: Sharers) -> Swap | None:
        """None for a weight that stays float."""
        _, linear = sharers[0]
        recipe, device = self._describe(linear)
        layers = [StoredLinear(self._tensors, place.path, recipe.n, recipe.k) for place, _ in sharers]
        stored = [layer for layer in layers if layer.mark() or "weight" in layer]
        if not any(layer.mark() for layer in stored):
            if recipe.config:
                problem = "is float, but the model's layer is quantized; load first, then quantize"
                raise (stored or layers)[0].error("weight", problem if stored else "is missing")
            return None

        first, *others = stored
        plain = self._checkpoint.read(first) if first.mark() else None
        for other in others:
            if not (plain and other.mark() and plain.same_as(self._checkpoint.read(other))):
                raise other.error(other.mark() or "weight", f"differs from {first.path}, to which it is tied")
        assert plain and plain.planes.scales is not None
        self._used.update(*(layer.taken for layer in stored))
        if not isinstance(linear, LinearMixin):
            self._check_swappable(sharers, first, recipe, device)
        recipe = recipe._replace(config=plain.config)
        recipe.engine(device, plain.planes.scales.dtype.name)  # raises if no method serves it
        return Swap(sharers, first, recipe, device)

    def _describe(self, linear: Module) -> tuple[Recipe, Device]:
        if isinstance(linear, LinearMixin):
            return linear._weight._recipe, linear._weight._device
        framework, weight = self._framework, linear.weight
        n, k = weight.shape[::-1] if framework.transposed else weight.shape
        return Recipe(framework, None, n, k, framework.dtype(weight)), framework.device(weight)

    def _check_swappable(
        self, sharers: Sharers, stored: StoredLinear, recipe: Recipe, device: Device
    ) -> None:
        obstacle = swap_obstacle(self._models, sharers, [])
        if recipe.dtype not in FLOAT_DTYPES:
            obstacle = f"its dtype is {recipe.dtype}"
        if obstacle:
            reason = obstacle.partition(";")[0]  # the rest is advice for quantize_model
            raise stored.error(str(stored.mark()), f"is quantized, but its layer cannot be swapped: {reason}")
        for place, linear in sharers:
            if linear.bias is not None:
                check_bias(self._framework, linear.bias, f"{place.path}.bias", recipe.dtype, device, recipe.n)

    def _choose_copy(self, tied: list[Copy]) -> Copy:
        """Writers keep one name of a tied tensor, or all of them."""
        tensors = self._tensors
        first, *others = stored = [copy for copy in tied if copy.name in tensors] or tied[:1]
        for name, target, transposed in stored:
            dtype, shape = self._framework.dtype(target), tuple(target.shape)
            tensors.check(name, FLOATS if dtype in FLOATS else (dtype,), shape[::-1] if transposed else shape)
            self._used.add(name)
        for other in others:
            if not np.array_equal(tensors.read(first.name), tensors.read(other.name)):
                raise tensors.error(other.name, f"differs from {first.name}, to which it is tied")
        return first

    def _check_unused(self, linears: set[str], modules: set[str]) -> None:
        """A part that the model lacks is worth a warning. One that changes a part it has is an error."""
        unused = []
        for name in sorted(self._tensors.entries.keys() - self._used):
            owner, _, last = name.rpartition(".")
            if owner in linears and last == "bias" and not self._tensors.read(name).any():
                continue  # AutoGPTQ gave every layer a bias
            if last in _KV_SCALES:
                raise self._tensors.error(name, "is for a quantized KV cache, which is not supported")
            if owner in linears or (owner in modules and "scale" in last):
                raise self._tensors.error(
                    name, "has no place in the model, and dropping it would change results"
                )
            unused.append(name)
        if unused:
            some = ", ".join(unused[:5]) + (f" and {len(unused) - 5} more" if unused[5:] else "")
            warnings.warn(f"{self._tensors.listing}: the model has no place for {some}", stacklevel=5)


def check_model(layer_type: type[LinearMixin], model: Module, done: str) -> None:
    framework, models = layer_type._framework, layer_type._models
    if not isinstance(model, models.module_type):
        given = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(f"expected a {framework.name} model, got {given}")
    if isinstance(model, (models.linear_type, layer_type)):
        raise TypeError(
            f"a lone linear cannot be {done}; put it in a model, under its name in the checkpoint"
        )


def tensors_of(layer_type: type[LinearMixin], model: Module, purpose: str) -> dict[str, Tensor]:
    tensor_type = layer_type._framework.tensor_type
    state: dict[str, Tensor] = {n: t for n, t in model.state_dict().items() if isinstance(t, tensor_type)}
    for name, tensor in state.items():
        if prod(tensor.shape) and not layer_type._models.address(tensor):
            raise ValueError(f"{name} has no memory to {purpose}; build the model on a real device")
    return state


def walk(models: Models, parent: Module, prefix: str) -> Iterator[tuple[Place, Module]]:
    for name, child in models.children(parent):
        yield Place(prefix + name, parent, name), child
        yield from walk(models, child, f"{prefix}{name}.")
