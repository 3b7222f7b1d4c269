"""Writes layers as compressed-tensors does, where its format means the same numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qlayers._checkpoints.formats.native import Layer, Scheme, by_scheme
from qlayers._config.config import QuantConfig, activation_format, weight_format
from qlayers._packing.fields import from_plain, pack, unsigned
from qlayers._weight.spec import G_IDX
from shared_kernels.formats import E8M0, WHOLE, Format


def expresses(layer: Layer) -> bool:
    config = layer.config
    if G_IDX in layer.state:  # It has dropped act-order, and refuses configs that have it.
        return False
    formats = filter(None, [weight_format(config, "float32"), activation_format(config)])
    # It has no ragged groups, and its outer scale divides, which rounds differently.
    if any(format.outer_scale or layer.k % format.block_shape(layer.n, layer.k)[1] for format in formats):
        return False
    if config.element == "e3m2" or (config.name == "block_wise_fp8" and config.scale_rounding):
        return False
    # Its MX inputs have the weights' type, and scales that round to even.
    mx_inputs = str(config.activations).startswith("mx")
    return not mx_inputs or (config.activations, config.scale_rounding) == (config.name, "even")


def options(layers: Mapping[str, Layer], float_linears: list[str]) -> dict[str, Any]:
    schemes = by_scheme(layers)
    groups = [_group(scheme, paths if len(schemes) > 1 else ["Linear"]) for scheme, paths in schemes.items()]
    formats = {group["format"] for group in groups}
    # A model that reuses its embedding may have no head, where transformers always builds one.
    ignored = [path for path in dict.fromkeys([*float_linears, "lm_head"]) if path not in layers]
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignored,
    }


def tensors(layer: Layer) -> dict[str, np.ndarray]:
    config, state = layer.config, dict(layer.state)
    format, layout = weight_format(config, "float32"), _layout(config)
    scales = state.pop("weight_scale_inv" if config.name == "block_wise_fp8" else "weight_scale")
    state["weight_scale"] = scales.reshape(1) if format.block == (WHOLE, WHOLE) else scales
    if format.element.is_integer:
        state["weight"] = from_plain(state["weight"], format.element.bits, layer.k)
    if layout == "pack-quantized":
        state["weight_packed"] = _pack(state.pop("weight"), format.element.bits)
        state["weight_shape"] = np.array([layer.n, layer.k], np.int64)
        if format.zero_point:
            state["weight_zero_point"] = _pack(state["weight_zero_point"].T, format.element.bits).T
    elif "pack" in layout:
        state["weight_packed"] = state.pop("weight")
    return state


def _layout(config: QuantConfig) -> str:
    if config.name.startswith("mx"):
        return "mxfp8-quantized" if config.name == "mxfp8" else f"{config.name}-pack-quantized"
    if config.element == "e4m3":
        return "float-quantized" if config.activations else "naive-quantized"
    if config.activations is None or not config.symmetric:
        return "pack-quantized"
    return "int-quantized" if config.activations == "int8_per_token" else "naive-quantized"


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    config, inputs = scheme.config, activation_format(scheme.config)
    return {
        "targets": targets,
        "format": _layout(config),
        "weights": _arguments(weight_format(config, "float32"), "channel", dynamic=False),
        "input_activations": inputs and _arguments(inputs, "token", dynamic=not scheme.static),
    }


def _arguments(format: Format, per_row: str, dynamic: bool) -> dict[str, Any]:
    rows, columns = format.block
    arguments = {
        "type": "int" if format.element.is_integer else "float",
        "num_bits": format.element.bits,
        "symmetric": not format.zero_point,
        "dynamic": dynamic,
    }
    if format.scale_dtype == E8M0:
        arguments["scale_dtype"] = "torch.uint8"
    if columns == WHOLE:
        return arguments | {"strategy": "tensor" if rows == WHOLE else per_row}
    if rows == 1:
        return arguments | {"strategy": "group", "group_size": columns}
    return arguments | {"strategy": "block", "block_structure": [rows, columns]}


def _pack(values: np.ndarray, bits: int) -> np.ndarray:
    """Each row's signed values in int32 words, with half their range added."""
    return pack(unsigned(values, bits), bits, "int32")
