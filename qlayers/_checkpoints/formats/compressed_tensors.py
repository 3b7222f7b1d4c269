"""compressed-tensors: groups of layers, each with a scheme for its weights and its inputs."""

import re

import numpy as np

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.files.tensors import Axis
from qlayers._checkpoints.formats.plain import Plain, fp8_weight, integer_weight, mx_weight, nvfp4_weight
from qlayers._checkpoints.formats.stored import Block, Shape, StoredLinear
from qlayers._packing.fields import packed_to_plain, signed, to_plain, unpack
from shared_kernels.formats import E4M3, FLOAT_DTYPES, WHOLE

_FORMATS = (
    "mixed-precision",
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "mxfp8")),
    *(f"{kind}-pack-quantized" for kind in ("nvfp4", "mxfp4", "mxfp6")),
)
_PER_TENSOR, _PER_ROW, _MX, _NVFP4 = (WHOLE, WHOLE), (1, WHOLE), (1, 32), (1, 16)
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
        settings.forbid("transform_config", "sparsity_config", "moe_sparsity_config", "kv_cache_scheme")
        settings.choice("format", among=_FORMATS, default=_FORMATS[0])
        groups = settings.section("config_groups")
        self.schemes = [_Scheme(groups.section(name)) for name in settings.get("config_groups")]
        self.ignored = _Targets(settings, "ignore")

    def read(self, layer: StoredLinear) -> Plain:
        scheme = max(self.schemes, key=lambda scheme: scheme.targets.closeness(layer.path), default=None)
        if not scheme or not scheme.targets.closeness(layer.path) or self.ignored.closeness(layer.path):
            raise layer.error(str(layer.mark()), "is quantized, but `targets` and `ignore` say it is not")
        return scheme.read(layer)


class _Targets:
    def __init__(self, settings: Settings, key: str) -> None:
        targets = settings.get(key, default=[])
        if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
            raise settings.unsupported(key, advice="it must be a list of strings")
        self.names = set(targets)
        try:
            self.patterns = [re.compile(target[3:]) for target in targets if target.startswith("re:")]
        except re.error as error:
            raise settings.unsupported(key, advice=f"a pattern is invalid: {error}") from None

    def closeness(self, path: str) -> int:
        """A layer's name outranks a pattern, and that its class. 0 is no match."""
        if path in self.names:
            return 3
        if any(pattern.match(path) for pattern in self.patterns):
            return 2
        return int("Linear" in self.names)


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
        if group.get("input_activations", default=None):
            self._read_activations(group)

    def _read_activations(self, group: Settings) -> None:
        inputs = group.section("input_activations")
        inputs.choice("symmetric", among=(True,), default=True)
        kind = inputs.choice("type", among=("int", "float"), default="int")
        bits = inputs.choice("num_bits", among=(4, 6, 8))
        dynamic = inputs.choice("dynamic", among=(True, False, "local"), default=False)
        self.activations = _ACTIVATIONS.get((kind, bits, _block(inputs), dynamic))
        self.static = dynamic is not True
        if self.activations is None:
            advice = "no scheme has such inputs" if dynamic else "a static scale must be FP8 per tensor"
            raise group.unsupported("input_activations", advice=advice)
        if self.activations.startswith("mx") and (self.integer, self.bits, self.block) != (False, bits, _MX):
            raise group.unsupported("input_activations", advice="MX inputs need weights of the same type")

    def read(self, layer: StoredLinear) -> Plain:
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
        if self.static and self.activations == "nvfp4":
            return plain.with_input_scale(1 / layer.scalar("input_global_scale"))  # It divides.
        return plain.with_input_scale(layer.scalar("input_scale")) if self.static else plain

    def _read_integers(self, layer: StoredLinear) -> Plain:
        bits, blocks = self.bits, layer.grid(self.block)
        if "weight" in layer:
            codes = layer.take("weight", (layer.rows, layer.columns), "int8")
            if bits == 4 and not -8 <= codes.min() <= codes.max() <= 7:
                raise layer.error("weight", "holds codes that do not fit in 4 bits")
            codes = to_plain(codes, bits)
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
        zeros = layer.take(name, (rows, groups), "int8")
        if bits == 4 and not -8 <= zeros.min() <= zeros.max() <= 7:
            raise layer.error(name, "holds zero points that do not fit in 4 bits")
        return zeros

    def _read_floats(self, layer: StoredLinear) -> Plain:
        bits, block, activations = self.bits, self.block, self.activations
        if bits == 8 and block != _MX:
            return fp8_weight(layer, block, layer.scales("weight_scale", layer.grid(block)), activations)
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
    implied = "group" if scheme.get("group_size", default=None) else "tensor"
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
