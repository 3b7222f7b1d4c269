"""Our own format, for what compressed-tensors cannot express: the plain layout and its configs."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.stored import PlainWeight, StoredLinear
from qlayers._config.config import QuantConfig, get_config, weight_format
from qlayers._config.schemes import ELEMENTS, STATIC_ACTIVATIONS
from qlayers._weight.spec import G_IDX, check_act_order
from shared_kernels.formats import E4M3, E8M0, FLOAT_DTYPES, QuantTensors

# Spelled out, so that a new field of QuantConfig does not change the format unnoticed.
_OPTIONS = "name", "element", "group_size", "symmetric", "scale_rounding", "activations"


class LayerScheme(NamedTuple):
    """What layers can have in common: a static input scale's value is a tensor of each."""

    config: QuantConfig
    static: bool
    act_order: bool = False


class Layer(NamedTuple):
    config: QuantConfig
    n: int
    k: int
    state: dict[str, np.ndarray]  # in the plain layout


def by_scheme(layers: Mapping[str, Layer]) -> dict[LayerScheme, list[str]]:
    paths = defaultdict(list)
    for path, layer in layers.items():
        config = get_config(layer.config, input_scale=None)
        paths[LayerScheme(config, "input_scale" in layer.state, G_IDX in layer.state)].append(path)
    return paths


def options(layers: Mapping[str, Layer]) -> dict[str, Any]:
    schemes = [
        {
            **{key: getattr(config, key) for key in _OPTIONS},
            "static_input_scale": static,
            **({"act_order": True} if act_order else {}),
            "layers": paths,
        }
        for (config, static, act_order), paths in by_scheme(layers).items()
    ]
    return {"quant_method": "qlayers", "schemes": schemes}


def tensors(layer: Layer) -> dict[str, np.ndarray]:
    """Codes of 8 bits get a third axis, or a loader that does not know the format takes them for floats."""
    codes = layer.state["weight"]
    codes = codes[..., None] if ELEMENTS[layer.config.element].bits == 8 else codes
    return {**layer.state, "weight": codes, "weight_shape": np.array([layer.n, layer.k], np.int64)}


class NativeReader:
    def __init__(self, settings: Settings) -> None:
        self.schemes: dict[str, LayerScheme] = {}
        if not isinstance(entries := settings.get("schemes"), list):
            raise settings.unsupported("schemes", advice="it must be a list")
        for index, entry in enumerate(entries):
            section = Settings((f"{settings.origin}: schemes[{index}]", entry))
            self.schemes |= dict.fromkeys(section.strings("layers"), _read_scheme(section))

    def scheme_of(self, layer: StoredLinear) -> LayerScheme:
        if (path := next((name for name in layer.names() if name in self.schemes), None)) is None:
            raise layer.refusal("is quantized, but no scheme lists its layer")
        return self.schemes[path]

    def read(self, layer: StoredLinear) -> PlainWeight:
        config, static, act_order = self.scheme_of(layer)
        layer.check_shape()
        if act_order:
            layer.read_group_order(G_IDX, config.group_size)
        plain = PlainWeight(config, _read_tensors(layer, config), g_idx=layer.g_idx)
        return plain.with_input_scale(layer.scalar("input_scale")) if static else plain


def _read_scheme(section: Settings) -> LayerScheme:
    static, act_order = section.flag("static_input_scale", False), section.flag("act_order", False)
    if static:
        section.choice("activations", among=STATIC_ACTIVATIONS)
    given = {key: section.get(key, default=None) for key in _OPTIONS}
    try:
        config = get_config(given)
        if act_order:
            check_act_order(config, "act_order")
        return LayerScheme(config, static, act_order)
    except ValueError as error:
        raise ValueError(f"{section.origin}: {error}") from None


def _read_tensors(layer: StoredLinear, config: QuantConfig) -> QuantTensors[np.ndarray]:
    format = weight_format(config, "float32")
    layer.widen(format.block)
    element, blocks = format.element, layer.grid(format.block)
    sides = layer.rows, layer.columns.per(8, element.bits)
    codes = layer.fp8_codes() if element == E4M3 else layer.take("weight", sides, element.storage)
    dtypes = tuple(dict.fromkeys(weight_format(config, dtype).scale_dtype for dtype in FLOAT_DTYPES))
    scales = layer.scales(config._scheme.scale_name, blocks, dtypes)
    return QuantTensors(
        codes,
        scales.view(np.uint8) if format.scale_dtype == E8M0 else scales,
        layer.take("weight_zero_point", blocks, "int8") if format.zero_point else None,
        layer.scales("weight_outer_scale", (1,), ("float32",)) if format.outer_scale else None,
    )
