"""Loads a checkpoint into a model, one tensor and one layer at a time."""

import os
import warnings
from collections import defaultdict, deque
from math import prod
from typing import Any, NamedTuple

import numpy as np

from qlayers._checkpoints.checkpoint import Checkpoint
from qlayers._checkpoints.fused import FusedNames, PackedModules
from qlayers._checkpoints.load.context import LoadContext, Step, write_bands
from qlayers._checkpoints.load.experts import plan_experts
from qlayers._checkpoints.load.foreign import experts_unstacked
from qlayers._checkpoints.load.linears import plan_linears
from qlayers._checkpoints.load.parallel import ParallelLoad
from qlayers._checkpoints.stored import FLOATS
from qlayers._checkpoints.walk import check_model, is_linear, is_quantized, routing_tables, tensors_of, walk
from qlayers._framework.protocol import Device, Framework, Lazy, Module, Tensor, some_of
from qlayers._layers.linear import LinearMixin
from qlayers._layers.loading import LoadingMixin
from qlayers._layers.moe.layer import MoEMixin
from qlayers._models.lazy import Placeholders
from qlayers._models.quantize import Choices, count_users
from qlayers._models.quantize import plan as plan_quantizing

_KV_SCALES = "k_scale", "v_scale", "kv_scale"


def load_checkpoint(
    layer_type: type[LinearMixin],
    lazy: Lazy,
    model: Module,
    source: str | os.PathLike[str] | Checkpoint,
    device: Any,
    packed: PackedModules | None,
    paddle_arch: int | None,
    experts_type: type[MoEMixin] | None = None,
    revision: str | None = None,
    choices: Choices | None = None,
) -> None:
    """`choices` say which of the linears that are stored in floats to quantize."""
    framework, models = layer_type._framework, layer_type._models
    check_model(layer_type, model, "loaded")
    home = _real_device(framework, device)
    checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source, paddle_arch, revision)
    context = LoadContext(layer_type, lazy, checkpoint, home, experts_type)
    if choices and choices.quantizes:
        work = plan_quantizing(models, model, count_users(models, model), choices.config, choices.rules)
        context.chosen, context.method = {places[0].path: config for places, config in work}, choices.method
    # Planning reads each quantized layer and lets it go, which keeps memory to one layer's worth.
    with experts_unstacked(context, model):
        plan = Plan(context, model, packed)

    made: Any = plan.placeholders.materialize(home)
    context.users.update(models.address(made.get(id(tensor), tensor)) for tensor in plan.tensors)
    # Biases come first: a new layer takes its bias from the one that it replaces.
    for copy in plan.copies:
        target = made.get(id(copy.target), copy.target).detach()
        region = checkpoint.tensors.whole(copy.name)
        write_bands(framework, region, target if target.ndim else target[None], copy.transposed)
    while plan.steps:
        plan.steps.popleft().apply()
    models.finish(model)

    if device is not None:
        modules = [model, *(module for _, module in walk(models, model))]
        if any(framework.device(t) != home for module in modules for t in models.own_tensors(module)):
            model.to(device)


def _real_device(framework: Framework, device: Any) -> Device:
    found = framework.default_device() if device is None else framework.named_device(device)
    if found.platform == "meta" and device is not None:
        raise ValueError("device must have memory to load into, which the meta device has not")
    return Device("cpu") if found.platform == "meta" else found


class Plan:
    """Each kind of layer makes steps. Whatever they leave of the state dict is copied as it is."""

    def __init__(self, context: LoadContext, model: Module, packed: PackedModules | None) -> None:
        layer_type, models = context.layer_type, context.layer_type._models
        modules = list(walk(models, model))
        paths = {place.path for place, _ in modules}
        linears, parallel = [], defaultdict(list)
        for place, module in modules:
            if isinstance(module, LoadingMixin):
                parallel[module].append(place.path)
            elif is_linear(layer_type, module):
                linears.append((place, module))
        quantized = [module for _, module in linears if is_quantized(module)]
        moes = [module for _, module in modules if isinstance(module, MoEMixin)]
        state = tensors_of(layer_type, model, without=[*parallel, *quantized, *moes])
        tables = routing_tables((place.path, module) for place, module in modules)
        state |= {name: table for name, table in tables if name in context.checkpoint.tensors}

        self.steps: deque[Step] = deque([*plan_experts(context, modules), *plan_linears(context, linears)])
        names, others = FusedNames(model, packed, paths), set(map(context.identity, state.values()))
        for layer, places in parallel.items():
            tied = not layer.quant_config and context.identity(layer._weight._tensors["weight"]) in others
            self.steps.append(ParallelLoad(context, places, layer, names, tied))

        differ = context.framework.transposed != context.checkpoint.transposed
        transposed = {f"{place.path}.weight" for place, _ in linears if differ}
        copies = [
            Copy(name, t, name in transposed) for name, t in state.items() if name not in context.replaced
        ]
        self.tensors = [copy.target for copy in copies]
        self.copies = _choose_copies(context, copies)
        self.placeholders = Placeholders(layer_type, context.lazy, model, self.tensors, context.replaced)
        _check_unused(context, paths)


def _check_unused(context: LoadContext, modules: set[str]) -> None:
    """A part that the model lacks is worth a warning. One that changes a part it has is an error."""
    tensors, unused = context.checkpoint.tensors, []
    for name in sorted(tensors.entries.keys() - tensors.used):
        owner, _, last = name.rpartition(".")
        if owner in context.linears and last == "bias" and not tensors.read(name).any():
            continue  # AutoGPTQ gave every layer a bias.
        if last in _KV_SCALES:
            raise tensors.error(name, "is for a quantized KV cache, which is not supported")
        if owner in context.linears or (owner in modules and "scale" in last):
            raise tensors.error(name, "has no place in the model, and dropping it would change results")
        unused.append(name)
    if unused:
        warnings.warn(f"{tensors.listing}: the model has no place for {some_of(unused)}", stacklevel=5)


class Copy(NamedTuple):
    """A tensor that is loaded as it is."""

    name: str
    target: Tensor
    transposed: bool


def _choose_copies(context: LoadContext, copies: list[Copy]) -> list[Copy]:
    """One for each tensor. Writers keep one name of a tied tensor, or all of them."""
    groups = defaultdict(list)
    for copy in copies:
        groups[context.identity(copy.target), prod(copy.target.shape)].append(copy)
    return [_choose(context, tied) for tied in groups.values()]


def _choose(context: LoadContext, tied: list[Copy]) -> Copy:
    tensors = context.checkpoint.tensors
    first, *others = stored = [copy for copy in tied if copy.name in tensors] or tied[:1]
    for name, target, transposed in stored:
        dtype, shape = context.framework.dtype(target), tuple(target.shape)
        tensors.check(name, FLOATS if dtype in FLOATS else (dtype,), shape[::-1] if transposed else shape)
    for other in others:
        pairs = zip(tensors.whole(first.name).bands(), tensors.whole(other.name).bands(), strict=True)
        if not all(np.array_equal(one, another) for (_, one), (_, another) in pairs):
            raise tensors.error(other.name, f"differs from {first.name}, to which it is tied")
    return first
