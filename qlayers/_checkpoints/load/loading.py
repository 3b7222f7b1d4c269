"""Loads a checkpoint into a model, one tensor and one layer at a time."""

import os
from typing import Any

from qlayers._checkpoints.formats.checkpoint import Checkpoint
from qlayers._checkpoints.load.context import LoadContext
from qlayers._checkpoints.load.copies import apply_copy
from qlayers._checkpoints.load.names import PackedModules, check_model, walk
from qlayers._checkpoints.load.plan import Plan
from qlayers._framework.protocol import Device, Framework, Lazy, Module
from qlayers._layers.linear import LinearMixin
from qlayers._layers.moe.layer import MoEMixin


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
) -> None:
    framework, models = layer_type._framework, layer_type._models
    check_model(layer_type, model, "loaded")
    home = _real_device(framework, device)
    checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source, paddle_arch, revision)
    job = LoadContext(layer_type, lazy, checkpoint, home, experts_type)
    # Planning reads each quantized layer and lets it go, which keeps memory to one layer's worth.
    plan = Plan(job, model, packed)

    made = plan.placeholders.materialize(home)
    job.users.update(models.address(made.get(id(tensor), tensor)) for tensor in plan.tensors)
    # Biases first: a new layer takes its bias from the one that it replaces.
    for copy in plan.copies:
        apply_copy(job, copy._replace(target=made.get(id(copy.target), copy.target)))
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
