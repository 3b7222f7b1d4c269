"""Quantizes a float checkpoint's weights one at a time, as transformers reads them."""

from collections import Counter
from copy import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps

from qlayers._checkpoints.files.folder import read_config
from qlayers._config.config import QuantConfig, get_config
from qlayers._layers.foreign import described
from qlayers._models.quantize import (
    Choices,
    count_users,
    exactly,
    head_patterns,
    plan,
    plan_experts,
    quantize_model,
    replace_linears,
)
from qlayers._weight.quantize import quantize
from qlayers._weight.weight import QuantizedWeight
from torch_impl.integrations.transformers.placement import stand_in
from torch_impl.layers import Linear
from torch_impl.moe import FusedExperts

_MODELS = Linear._models


class FloatLoad(ConversionOps):
    def __init__(self, model: Any, files: list[Path], request: Any) -> None:
        if not hasattr(request, "config"):
            raise ValueError("this quantization_config describes a saved checkpoint; make a QLayersConfig")
        if files and read_config(files[0].parent).get("quantization_config"):
            raise ValueError(f"{files[0].parent} is already quantized; read it with ql.load_checkpoint")
        skips = [(pattern, None) for pattern in request.skip]
        heads = [(pattern, None) for pattern in head_patterns(_MODELS, model)]
        rules = [*skips, *request.overrides, *heads]
        default, self._method = get_config(request.config), request.method
        with torch.device("cpu"):  # the model is being built on the meta device, but gates are probed
            mixtures = plan_experts(Linear, FusedExperts, model, Counter(), default, rules, self._method)
        linears = plan(_MODELS, model, Counter(), default, rules, bool(mixtures))
        self._work = [*linears, *((places, conversion.config) for places, conversion in mixtures)]
        self._conversions = {conversion.path: conversion for _, conversion in mixtures}
        self._model, self._shapes = model, {name: tensor.shape for name, tensor in model.named_parameters()}
        self._arrived: dict[str, dict[str, Tensor]] = {}  # by experts, tensors that wait for the others
        self._made: dict[str, Any] = {}  # by path, a linear's weight or the experts' layer
        self._error: Exception | None = None

        # Only the files can show whether a tie holds, so tied weights wait in float for the end.
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self.configs: dict[str, QuantConfig] = {}
        for (first, *others), config in self._work:
            if not others and tied.isdisjoint(names := self._names(first.path)):
                self.configs |= dict.fromkeys(names, config)

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """There are several tensors where the files fuse what the model keeps apart."""
        tensors = {name: value[0] if isinstance(value, list) else value for name, value in input_dict.items()}
        return {name: self._take(name, t) if name in self.configs else t for name, t in tensors.items()}

    def finish(self, model: nn.Module) -> None:
        # Some versions of transformers check no shapes once there is a quantizer.
        for name, tensor in model.named_parameters():
            if tensor.shape != (shape := self._shapes.get(name, tensor.shape)):
                raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
        if self._error:
            raise self._error
        for path, arrived in self._arrived.items():
            raise ValueError(f"the checkpoint has only {', '.join(arrived)} of {path}")

        users = count_users(_MODELS, model)
        waiting: dict[str, QuantConfig] = {}
        for places, config in self._work:
            place, made = places[0], self._made.pop(places[0].path, None)
            if isinstance(made, QuantizedWeight):
                replace_linears(Linear, [(place, place.module(_MODELS))], made, users)
            elif made is not None:
                _MODELS.replace(place.parent, place.name, made.train(model.training))
            elif all(_was_read(model.get_parameter(name)) for name in self._names(place.path)):
                waiting |= {exactly(place.path): config for place in places}
        quantize_model(Linear, model, Choices.of(None, (), waiting, self._method), False, FusedExperts)

    def _names(self, path: str) -> list[str]:
        """Of the float tensors that quantizing this module uses up."""
        own = self._conversions[path].names if path in self._conversions else ("weight",)
        return [f"{path}.{name}" for name in own]

    def _take(self, name: str, tensor: Tensor) -> Tensor:
        if hasattr(tensor, "device_mesh"):
            return tensor  # a shard, which is refused at the end
        if not self._error:
            try:
                self._quantize(name, tensor)
            except Exception as error:
                self._error = error  # transformers would log it, and raise one that names no cause
        return stand_in(tensor, tensor.device)

    def _quantize(self, name: str, tensor: Tensor) -> None:
        path, _, own = name.rpartition(".")
        if (conversion := self._conversions.get(path)) is None:
            row = described(_MODELS, self._model.get_submodule(path))
            matrix = tensor.T if row and row.transposed else tensor
            self._made[path] = quantize(Linear._framework, matrix, self.configs[name], name, self._method)
            return
        self._arrived.setdefault(path, {})[own] = tensor
        if len(self._arrived[path]) == len(conversion.names):
            floats = copy(self._model.get_submodule(path))
            floats._parameters = floats._parameters | self._arrived.pop(path)
            conversion.check(floats)
            self._made[path] = conversion.apply(floats)


def _was_read(parameter: Tensor) -> bool:
    """Or else transformers has initialized it, and it stays float to be trained."""
    return getattr(parameter, "_is_hf_initialized", False)
