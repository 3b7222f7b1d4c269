"""Loads a checkpoint into a model, one tensor and one layer at a time."""

import os
from collections import Counter

import numpy as np

from qlayers._checkpoints.checkpoint import Checkpoint
from qlayers._checkpoints.plan import Copy, Plan, Swap, check_model
from qlayers._config import QuantConfig, get_config
from qlayers._framework import Framework, Module
from qlayers._host import to_tensor
from qlayers._layer import LinearMixin
from qlayers._model import replace_linears


def load_checkpoint(
    layer_type: type[LinearMixin], model: Module, source: str | os.PathLike[str], paddle_arch: int | None
) -> None:
    framework, models = layer_type._framework, layer_type._models
    check_model(layer_type, model, "loaded")
    checkpoint = Checkpoint(source, paddle_arch)
    # Planning reads each quantized layer and lets it go, which keeps memory to one layer's worth.
    plan = Plan(layer_type, model, checkpoint)

    # Biases first: a new layer takes its bias from the one that it replaces.
    for copy in plan.copies:
        _copy(framework, copy, checkpoint.tensors.read(copy.name))
    while plan.swaps:
        _swap(layer_type, plan.swaps.popleft(), checkpoint, plan.users)
    models.finish(model)


def _copy(framework: Framework, copy: Copy, array: np.ndarray) -> None:
    if array.size:
        target = copy.target.detach() if array.ndim else copy.target.detach()[None]
        array = (array.T if copy.transposed else array).astype(framework.dtype(target), copy=False)
        with framework.ops.scope(target):
            framework.ops.write(target, to_tensor(framework, array, framework.device(target)))


def _swap(layer_type: type[LinearMixin], swap: Swap, checkpoint: Checkpoint, users: Counter[int]) -> None:
    framework = layer_type._framework
    plain = checkpoint.read(swap.stored)
    arrays = swap.recipe.by_name(plain.planes)
    if plain.input_scale is not None:
        arrays["input_scale"] = plain.input_scale
    state = {name: to_tensor(framework, array, swap.device) for name, array in arrays.items()}

    place, first = swap.sharers[0]
    reloading = isinstance(first, LinearMixin)
    if reloading and _same_kind(first.quant_config, plain.config):
        first._load_weight(state, f"{place.path}.")  # in place, so that captured graphs see it
        weight = first._weight
    else:
        weight = swap.recipe.build(state)

    if reloading:
        for _, linear in swap.sharers:
            linear._weight = weight
            linear._register_weight()
    else:
        replace_linears(layer_type, swap.sharers, weight, users)


def _same_kind(old: QuantConfig | None, new: QuantConfig) -> bool:
    """Whether they differ at most in the value of a static scale."""
    if old and old.input_scale and new.input_scale:
        return get_config(old, input_scale=new.input_scale) == new
    return old == new
