"""Loads a checkpoint into a model, one tensor and one layer at a time."""

import os
import re
import warnings
from collections import defaultdict, deque
from typing import Any

from qlayers._checkpoints.checkpoint import Checkpoint
from qlayers._checkpoints.files.folder import brief, brief_errors
from qlayers._checkpoints.fused import FusedNames, PackedModules
from qlayers._checkpoints.load.context import LoadContext, Step
from qlayers._checkpoints.load.copies import Copies
from qlayers._checkpoints.load.experts import plan_experts
from qlayers._checkpoints.load.foreign import experts_unstacked
from qlayers._checkpoints.load.guard import refusing_to_run, unguarded
from qlayers._checkpoints.load.linears import plan_linears
from qlayers._checkpoints.load.parallel import ParallelLoad
from qlayers._checkpoints.walk import check_model, is_linear, is_quantized, routing_tables, tensors_of, walk
from qlayers._framework.protocol import Device, Framework, Lazy, Module, Tensor, some_of
from qlayers._layers.linear import LinearMixin
from qlayers._layers.loading import LoadingMixin
from qlayers._layers.moe.layer import MoEMixin
from qlayers._models.lazy import Placeholders
from qlayers._models.quantize import Choices, count_users, modules_of
from qlayers._models.quantize import plan as plan_quantizing
from qlayers._models.quantize import plan_experts as plan_converting

# What only an attention with a quantized KV cache needs, as each writer names it.
_KV_CACHE = re.compile(
    r"\.(([qkv]|kv|prob|kv_cache)_(scale|zero_point|offset)|[kv]_proj\.([kv]_bias|output_scale))$"
)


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
    """`choices` say which of the layers that are stored in floats to quantize."""
    framework, models = layer_type._framework, layer_type._models
    check_model(layer_type, model, "loaded")
    home = _real_device(framework, device)
    checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source, paddle_arch, revision)
    context = LoadContext(
        layer_type, lazy, checkpoint, home, experts_type, choices.method if choices else None
    )
    # Planning reads each quantized layer and lets it go, which keeps memory to one layer's worth.
    with brief_errors(), unguarded(models, model):
        if file_names := models.file_names(model):
            file_names.adopt(checkpoint, _float_state(layer_type, model))
        if choices and choices.quantizes:
            asked = model, count_users(models, model), choices.config, choices.rules
            mixtures = plan_converting(layer_type, experts_type, *asked, choices.method)
            context.chosen = {places[0].path: conversion.config for places, conversion in mixtures}
            work = plan_quantizing(models, *asked, bool(mixtures))
            context.chosen |= {places[0].path: config for places, config in work}
        with experts_unstacked(context, model):
            plan = Plan(context, model, packed)
    with refusing_to_run(models, model):
        plan.apply()
        models.finish(model, is_loaded=True)
        tensors = (tensor for module in modules_of(models, model) for tensor in models.own_tensors(module))
        if device is not None and any(framework.device(tensor) != home for tensor in tensors):
            model.to(device)


def _real_device(framework: Framework, device: Any) -> Device:
    found = framework.default_device() if device is None else framework.named_device(device)
    if found.platform == "meta" and device is not None:
        raise ValueError("device must have memory to load into, which the meta device has not")
    return Device("cpu") if found.platform == "meta" else found


def _float_state(layer_type: type[LinearMixin], model: Module) -> dict[str, Tensor]:
    """The state dict, less the weights that our layers load for themselves."""
    modules = modules_of(layer_type._models, model)
    ours = [m for m in modules if isinstance(m, LoadingMixin | MoEMixin) or is_quantized(m)]
    return tensors_of(layer_type, model, without=ours)


class Plan:
    """Each kind of layer makes steps. Whatever they leave of the state dict is copied as it is."""

    def __init__(self, context: LoadContext, model: Module, packed: PackedModules | None) -> None:
        self._context = context
        layer_type, models = context.layer_type, context.layer_type._models
        modules = list(walk(models, model))
        paths = {place.path for place, _ in modules}
        linears, parallel = [], defaultdict(list)
        for place, module in modules:
            if isinstance(module, LoadingMixin):
                parallel[module].append(place.path)
            elif is_linear(layer_type, module):
                linears.append((place, module))
        state = _float_state(layer_type, model)
        tables = routing_tables((place.path, module) for place, module in modules)
        state |= {name: table for name, table in tables if name in context.checkpoint.tensors}

        context.linears.update(context.checkpoint.parts)
        self.steps: deque[Step] = deque([*plan_experts(context, modules), *plan_linears(context, linears)])
        names, others = FusedNames(model, packed, paths), set(map(context.identity, state.values()))
        for layer, places in parallel.items():
            tied = not layer.quant_config and context.identity(layer._weight._tensors["weight"]) in others
            self.steps.append(ParallelLoad(context, places, layer, names, tied))

        differ = context.framework.transposed != context.checkpoint.transposed
        transposed = {f"{place.path}.weight" for place, _ in linears if differ}
        state = {name: tensor for name, tensor in state.items() if name not in context.replaced}
        self.tensors = list(state.values())
        self.copies = Copies(
            context, {"": model} | {place.path: module for place, module in modules}, state, transposed
        )
        self.placeholders = Placeholders(layer_type, context.lazy, model, self.tensors, context.replaced)
        _check_unused(context, paths)

    def apply(self) -> None:
        context, address = self._context, self._context.layer_type._models.address
        made = self.placeholders.materialize(context.device)
        context.users.update(address(made.get(id(tensor), tensor)) for tensor in self.tensors)
        # Biases come first: a new layer takes its bias from the one that it replaces.
        self.copies.apply(made)
        while self.steps:
            self.steps.popleft().apply()


def _check_unused(context: LoadContext, modules: set[str]) -> None:
    """A part that the model lacks is worth a warning. One that changes a part it has is an error."""
    tensors, unused, cache_scales = context.checkpoint.tensors, [], []
    for name in sorted(tensors.entries.keys() - tensors.used):
        owner, _, last = name.rpartition(".")
        if owner in context.linears and last == "bias" and not tensors.read(name).any():
            continue  # AutoGPTQ gave every layer a bias.
        if _KV_CACHE.search(name):
            cache_scales.append(name)
        elif owner in context.linears or (owner in modules and "scale" in last):
            raise tensors.error(name, "has no place in the model, and dropping it would change results")
        else:
            unused.append(name)
    notes = {
        "the model has no place for": unused,
        "the KV cache stays float, so it has no use for": cache_scales,
        "these cannot run quantized, and hold their values as floats:": context.checkpoint.decoded,
    }
    for note, names in notes.items():
        if names:
            warnings.warn(brief(f"{tensors.listing}: {note} {some_of(names)}"), stacklevel=5)
