"""FastDeploy's settings: its configs and its environment variables."""

import copy
import json
import os
from pathlib import Path
from typing import Any, Literal, Protocol

from qlayers._checkpoints.checkpoint import quantized_paths
from qlayers._checkpoints.files.settings import read_settings
from qlayers._checkpoints.files.tensors import Tensors
from qlayers._config.config import QuantConfig
from qlayers._engines.selection import device_target
from qlayers._framework.protocol import Device, Module
from qlayers._packing.paddle_layouts import check_arch
from shared_kernels.formats import WHOLE

ARCH_FLAG = "FLAGS_weight_only_linear_arch"
KINDS = {"all": ("linear", "moe"), "linears": ("linear",), "experts": ("moe",)}


class FastDeployConfig(Protocol):
    is_checkpoint_bf16: bool
    weight_only_linear_arch: int | None

    def _scheme(self, layer: Module, prequantized: bool) -> QuantConfig: ...


def flagged_arch() -> int | None:
    if not (text := os.environ.get(ARCH_FLAG)):
        return None
    return check_arch(int(text) if text.isdecimal() else text, ARCH_FLAG)  # type: ignore[arg-type]


def device_arch(device: Device) -> int | None:
    """Without the flag, FastDeploy takes a checkpoint to be laid out for the GPU that it runs on."""
    if device.platform == "gpu" and (target := device_target(device)).architecture:
        return target.capability
    return None


def stored_arch(flagged: int | None, device: Device) -> int:
    return check_arch(flagged or device_arch(device), ARCH_FLAG)


def linear_group_size(k: int) -> int:
    """FastDeploy quantizes in groups for Machete, and by channel otherwise."""
    if os.environ.get("FD_USE_MACHETE", "1") != "1":
        return WHOLE
    return next((size for size in (128, 64) if k % size == 0), WHOLE)


def chosen_kinds(layers: str | None) -> tuple[str, ...]:
    label = "QLAYERS_FASTDEPLOY_LAYERS" if layers is None else "layers"
    layers = os.environ.get(label) or "all" if layers is None else layers
    if layers not in KINDS:
        raise ValueError(f"{label} must be {' or '.join(map(repr, KINDS))}, got {layers!r}")
    return KINDS[layers]


def caches_weights() -> bool:
    return bool(int(os.environ.get("FD_ENABLE_MODEL_LOAD_CACHE") or 0))


def checkpoint_kind(args: Any, model: Any) -> Literal["floats", "foreign"] | None:
    """From a worker's arguments and model config. None is for FastDeploy's own formats, or no files."""
    declared = model.quantization_config
    if declared and ("quantization" in declared or args.dynamic_load_weight):
        return None
    try:
        tensors = Tensors(Path(model.model))
    except (OSError, ValueError):
        if declared and args.load_choices != "dummy":
            raise
        # Where no tensor is ever read, only a label can say that there are codes.
        reads_none = args.dynamic_load_weight or args.load_choices == "dummy"
        return "floats" if reads_none and not declared else None
    if read_settings(tensors):
        return None if args.dynamic_load_weight else "foreign"
    return None if quantized_paths(tensors) else "floats"


def asked_options(args: Any, model: Any) -> dict[str, Any]:
    """The checkpoint's, or else those of `--quantization`, which may be a name, a dict or its JSON."""
    asked = model.quantization_config or args.quantization or {}
    if isinstance(asked, str):
        return json.loads(asked) if asked.lstrip().startswith("{") else {"quantization": asked}
    return asked


def labelled_as_floats(args: Any, model: Any) -> tuple[Any, Any]:
    """Copies for FastDeploy's parser, to which any option beside the name means a quantized checkpoint."""
    args, model = copy.copy(args), copy.copy(model)
    asked = asked_options(args, model)
    if len(asked) > 1 and "quantization" in asked:
        args.quantization, model.model_format = {**asked, "is_quantized": False}, "paddle"
    args.dynamic_load_weight = False
    return args, model


def is_chosen_plugin(name: str) -> bool:
    return name in (word.strip() for word in os.environ.get("FD_PLUGINS", "").split(","))
