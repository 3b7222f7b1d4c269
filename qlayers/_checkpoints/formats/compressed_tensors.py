"""compressed-tensors: groups of layers, each with a scheme for its weights and its inputs."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np

from qlayers._checkpoints.files.folder import model_types
from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.files.tensors import Axis
from qlayers._checkpoints.formats.native import Layer, LayerScheme, by_scheme
from qlayers._checkpoints.stored import (
    Block,
    PlainWeight,
    Shape,
    StoredLinear,
    fp8_weight,
    integer_weight,
    mx_weight,
    nvfp4_weight,
)
from qlayers._config.config import QuantConfig, activation_format, weight_format
from qlayers._config.schemes import ACTIVATIONS, ELEMENTS
from qlayers._packing.fields import from_plain, pack, packed_to_plain, signed, to_plain, unpack, unsigned
from qlayers._weight.spec import G_IDX
from shared_kernels.formats import E4M3, E8M0, FLOAT_DTYPES, WHOLE, Format, ceil_div

_FORMATS = (
    "mixed-precision",
    "dense",  # Writers leave this default where only the KV cache is quantized, or their own code packs.
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "mxfp8")),
    *(f"{kind}-pack-quantized" for kind in ("nvfp4", "mxfp4", "mxfp6")),
)
_PER_TENSOR, _PER_ROW, _MX, _NVFP4 = (WHOLE, WHOLE), (1, WHOLE), (1, 32), (1, 16)
_WRAPPERS = "model", "backbone", "language_model", "vision_model"
# By type, bits, block and whether the scale is dynamic.
_ACTIVATIONS: dict[tuple[str, int, Block, bool | str], str] = {
    ("float", 8, _PER_TENSOR, False): "fp8_per_tensor",
    ("float", 8, _PER_TENSOR, True): "fp8_per_tensor",
    ("float", 8, _PER_ROW, True): "fp8_per_token",
    ("float", 8, (1, 128), True): "fp8_per_group",
    ("int", 8, _PER_ROW, True): "int8_per_token",
    ("float", 4, _NVFP4, True): "nvfp4",
    ("float", 4, _NVFP4, "local"): "nvfp4",  # under a static outer scale
    **{("float", bits, _MX, True): f"mxfp{bits}" for bits in (4, 6, 8)},
}


class CompressedTensorsReader:
    def __init__(self, settings: Settings) -> None:
        settings.forbid("transform_config")
        for key in filter(settings.has, ("sparsity_config", "moe_sparsity_config")):
            settings.section(key).choice("format", among=("dense",))  # That is only a note on zeros.
        if settings.has("quantization_config"):  # Its first releases nested the rest.
            settings = settings.section("quantization_config")
        settings.choice("format", among=_FORMATS, default=_FORMATS[0])
        groups = settings.sections("config_groups").values()
        self.schemes = [_Scheme(group) for group in groups if not _is_for_attention(group)]
        _Targets(settings, "ignore")  # The tensors show which layers are float, so this is only checked.

    def read(self, layer: StoredLinear) -> PlainWeight:
        """By the group that names the layer most closely. If none does, by the only one that fits."""
        closeness = [scheme.targets.closeness(layer) for scheme in self.schemes]
        if not closeness:
            raise layer.refusal("is quantized, but config_groups has no scheme for weights")
        if max(closeness) or not closeness[1:]:
            return self.schemes[closeness.index(max(closeness))].as_stored(layer).read(layer)
        fitting = {}
        for scheme in self.schemes:
            with suppress(ValueError):
                fitting[scheme.read(copy(layer)).config] = scheme
        if len(fitting) != 1:
            raise layer.refusal(f"is in no group's `targets`, and its tensors fit {len(fitting)} schemes")
        return fitting.popitem()[1].read(layer)


def _is_for_attention(group: Settings) -> bool:
    """Such a group quantizes queries, keys and values. They stay float here, as the KV cache does."""
    targets = [] if group.has("weights") else group.strings("targets", [])
    return bool(targets) and all(re.search(r"(attn|attention)\$?$", target.lower()) for target in targets)


class _Targets:
    def __init__(self, settings: Settings, key: str) -> None:
        self.names = set(targets := settings.strings(key, []))
        try:
            self.patterns = [re.compile(target[3:]) for target in targets if target.startswith("re:")]
        except (re.error, OverflowError, RecursionError) as error:
            raise settings.unsupported(key, advice=f"a pattern is invalid: {error}") from None

    def closeness(self, layer: StoredLinear) -> int:
        """A layer's name outranks a pattern, and that its class. 0 is no match."""
        if self.names.intersection(paths := layer.names()):
            return 3
        if any(pattern.match(path) for pattern in self.patterns for path in paths):
            return 2
        return int(layer.class_name in self.names)


class _Scheme:
    def __init__(self, group: Settings) -> None:
        group.forbid("output_activations")
        group.choice("format", among=_FORMATS, default=_FORMATS[0])
        self.targets, weights = _Targets(group, "targets"), group.section("weights")
        self.integer = weights.choice("type", among=("int", "float"), default="int") == "int"
        self.bits = weights.choice("num_bits", among=(4, 8) if self.integer else (4, 6, 8))
        self.block = _block(weights)
        self.symmetric = weights.choice("symmetric", among=(True, not self.integer), default=True)
        self.act_order = str(weights.get("actorder", default="")).lower() in ("group", "dynamic", "true")
        if not self.integer and self.bits < 8:
            weights.choice("group_size", among=(16, 32) if self.bits == 4 else (32,))
        self.activations: str | None = None
        self.static = False
        if group.has("input_activations"):
            self._read_activations(group)

    def _read_activations(self, group: Settings) -> None:
        inputs = group.section("input_activations")
        inputs.choice("symmetric", among=(True,), default=True)
        kind = inputs.choice("type", among=("int", "float"), default="int")
        bits = inputs.choice("num_bits", among=(4, 6, 8))
        dynamic = inputs.choice("dynamic", among=(True, False, "local"), default=False)
        if dynamic and not (inputs.has("strategy") or inputs.has("group_size")):
            raise ValueError(
                f"{inputs.origin}: strategy is missing, and no tensor shows that of dynamic scales"
            )
        self.activations = _ACTIVATIONS.get((kind, bits, _block(inputs), dynamic))
        self.static = dynamic is not True
        if self.activations is None:
            advice = "no scheme has such inputs" if dynamic else "a static scale must be FP8 per tensor"
            raise group.unsupported("input_activations", advice=advice)
        if _block(inputs) == _MX and (self.integer, self.bits, self.block) != (False, bits, _MX):
            raise group.unsupported("input_activations", advice="MX inputs need weights of the same type")
        # The dtype decides how a dynamic scale is rounded.
        dtypes = {_MX: ("uint8", E8M0), _NVFP4: (E4M3.name,)}.get(_block(inputs), FLOAT_DTYPES)
        inputs.choice(
            "scale_dtype", among=(None, *dtypes, *(f"torch.{name}" for name in dtypes)), default=None
        )

    def as_stored(self, layer: StoredLinear) -> "_Scheme":
        """With the bits and groups that a packed layer's shapes show, where they leave no doubt."""
        words, scales = layer.shape("weight_packed"), layer.shape("weight_scale")
        if not (self.integer and self.block[0] == 1 and words and scales and "weight_shape" in layer):
            return self
        scheme, n, k = copy(self), layer.rows.size, layer.columns.size
        scheme.bits = next(
            (bits for bits in (self.bits, 4, 8) if words == (n, ceil_div(k * bits, 32))), self.bits
        )
        blocks = self.block, *((1, size) for size in (32, 64, 128, 256) if k % size == 0), _PER_ROW
        fitting = (block for block in blocks if scales == (n, Axis.whole(k).per(block[1]).size))
        scheme.block = next(fitting, self.block)
        return scheme

    def read(self, layer: StoredLinear) -> PlainWeight:
        layer.widen(self.block)
        if "weight_shape" in layer:
            layer.check_shape()
        if self.act_order or "weight_g_idx" in layer:
            layer.read_group_order("weight_g_idx", self.block[1])
            if layer.g_idx is not None and (not self.integer or self.block[0] != 1):
                raise layer.error("weight_g_idx", "shuffles the groups, which only integer groups support")
        if self.symmetric:
            _check_no_offset(layer, "weight_zero_point", layer.grid(self.block))
        _check_no_offset(layer, "input_zero_point", (1,))
        plain = self._read_integers(layer) if self.integer else self._read_floats(layer)
        if self.static and ACTIVATIONS[str(self.activations)].outer_scale:
            return plain.with_input_scale(1 / layer.scalar("input_global_scale"))  # It divides.
        return plain.with_input_scale(layer.scalar("input_scale")) if self.static else plain

    def _read_integers(self, layer: StoredLinear) -> PlainWeight:
        bits, blocks = self.bits, layer.grid(self.block)
        if "weight" in layer:
            codes = to_plain(self._unpacked(layer, "weight", (layer.rows, layer.columns), "codes"), bits)
        else:
            words = layer.take("weight_packed", (layer.rows, layer.columns.per(32 // bits)), "int32")
            codes = packed_to_plain(words, bits, layer.k)
        scales = layer.scales("weight_scale", blocks)
        zeros = None if self.symmetric else self._read_zeros(layer, *blocks)
        return integer_weight(layer, bits, self.block, codes, scales, zeros, self.activations)

    def _read_zeros(self, layer: StoredLinear, rows: Axis, groups: Axis) -> np.ndarray:
        name, bits = "weight_zero_point", self.bits
        if name in layer and layer.dtype(name) == "int32":
            words = layer.take(name, (rows.per(32 // bits), groups), "int32")
            return signed(unpack(words.T, bits)[:, : rows.length], bits).T
        return self._unpacked(layer, name, (rows, groups), "zero points")

    def _unpacked(self, layer: StoredLinear, name: str, shape: Shape, what: str) -> np.ndarray:
        values = layer.take(name, shape, "int8")
        if self.bits == 4 and not -8 <= values.min() <= values.max() <= 7:
            raise layer.error(name, f"holds {what} that do not fit in 4 bits")
        return values

    def _read_floats(self, layer: StoredLinear) -> PlainWeight:
        bits, block, activations = self.bits, self.block, self.activations
        if bits == 8 and block != _MX:
            return fp8_weight(layer, block, activations)
        if bits == 8:
            codes = layer.fp8_codes()
        else:
            codes = layer.take("weight_packed", (layer.rows, layer.columns.per(8, bits)), "uint8")
        if block == _NVFP4:
            # This scale divides, and ours multiplies.
            return nvfp4_weight(layer, codes, 1 / layer.scalar("weight_global_scale"), activations)
        element = {4: "e2m1", 6: "e2m3", 8: "e4m3"}[bits]
        return mx_weight(
            layer, f"mxfp{bits}", codes, element=element, scale_rounding="even", activations=activations
        )


def _block(scheme: Settings) -> Block:
    scheme.forbid("sub_block_structure", "scale_block_structure")
    implied = "group" if scheme.has("group_size") else "tensor"
    strategies = "tensor", "channel", "token", "group", "tensor_group", "block"
    match scheme.choice("strategy", among=strategies, default=implied):
        case "tensor":
            return _PER_TENSOR
        case "channel" | "token":
            return _PER_ROW
        case "block":
            return scheme.block("block_structure")
    return 1, scheme.size("group_size")


def _check_no_offset(layer: StoredLinear, name: str, shape: Shape) -> None:
    """Older writers saved zero points for symmetric schemes too."""
    if name in layer and layer.take(name, shape, "int8", E4M3.name, *FLOAT_DTYPES).astype(np.float32).any():
        raise layer.error(name, "is not zero, though the scheme is symmetric")


def all_under(path: str) -> str:
    """For `ignore`: a module of float experts, and the linears that other readers take it to hold."""
    return rf"re:{re.escape(path)}(\..*)?$"


def under_any_wrapper(options: dict[str, Any]) -> None:
    """Adds a pattern for each named layer, as each reader nests a model's parts its own way."""
    wrappers = rf"(({'|'.join(_WRAPPERS)})\.)*"
    for names in (options["ignore"], *(group["targets"] for group in options["config_groups"].values())):
        for path in [name for name in names if "." in name and not name.startswith("re:")]:
            steps = r"\.".join(re.escape(step) for step in path.split(".") if step not in _WRAPPERS)
            names.append("re:" + wrappers + steps.replace(r"\.", r"\." + wrappers, 1) + "$")


def misleads_transformers(configs: Iterable[QuantConfig]) -> bool:
    """Whether it misreads the experts of a model with these configs. It takes one plain integer scheme."""
    config, *others = set(configs)
    return bool(others) or not (config._scheme.is_affine and config.symmetric and not config.activations)


def loses_stacked_experts(config: Mapping[str, Any]) -> bool:
    """Whether this format makes transformers look for the model's experts one by one, even float ones."""
    return bool(model_types(config) & {"llama4", "llama4_text"})


def expresses(layer: Layer) -> bool:
    """Whether the layer can be written in this format, and mean the same numbers."""
    config = layer.config
    if G_IDX in layer.state:  # It has dropped act-order, and refuses configs that have it.
        return False
    weights, inputs = weight_format(config, "float32"), activation_format(config)
    formats = filter(None, [weights, inputs])
    # It has no ragged groups, and its outer scale divides, which rounds differently.
    if any(format.outer_scale or layer.k % format.block_shape(layer.n, layer.k)[1] for format in formats):
        return False
    if config.element == "e3m2" or (config.scale_rounding and not config._scheme.is_mx):
        return False
    # Its MX inputs have the weights' type, and scales that round to even.
    return not inputs or inputs.block != _MX or (inputs == weights and config.scale_rounding == "even")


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
    scales = state.pop(config._scheme.scale_name)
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
    if config._scheme.is_mx:
        bits = ELEMENTS[config.element].bits
        return "mxfp8-quantized" if bits == 8 else f"mxfp{bits}-pack-quantized"
    if config.element == "e4m3":
        return "float-quantized" if config.activations else "naive-quantized"
    if config.activations is None or not config.symmetric:
        return "pack-quantized"
    return "int-quantized" if config.activations == "int8_per_token" else "naive-quantized"


def _group(scheme: LayerScheme, targets: list[str]) -> dict[str, Any]:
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
