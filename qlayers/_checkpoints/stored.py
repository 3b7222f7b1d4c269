"""One linear layer as the files hold it, and the same numbers in our schemes and plain layout."""

from dataclasses import replace
from math import lcm, prod
from typing import Any, NamedTuple

import numpy as np

from qlayers._checkpoints.files.tensors import Axis, Tensors
from qlayers._config.config import QuantConfig, activation_format, get_config, weight_format, with_scale_of
from qlayers._config.schemes import SCHEMES
from qlayers._packing.fields import from_plain, to_plain
from qlayers._packing.quantize import dequantize_array
from qlayers._weight.spec import G_IDX, ScaleLayout
from shared_kernels.formats import E4M3, E8M0, FLOAT_DTYPES, WHOLE, QuantTensors

Block = tuple[int, int]  # rows and columns that share a scale
Shape = tuple[int | Axis, ...]
FLOATS = (*FLOAT_DTYPES, "float64")
CODES = "qweight", "weight_packed", "quant_weight", "weight_blocks"
MARKERS = *CODES, "qzeros", "weight_scale", "weight_scale_inv"
_PACKED = 8, 64  # No format packs more rows or columns than these together.


class StoredLinear:
    """Hands out a layer's tensors, checked.

    Only the window of `rows` and `columns` is read, and `n` and `k` are its sides.
    """

    def __init__(self, tensors: Tensors, path: str, n: int | Axis = 0, k: int | Axis = 0) -> None:
        self.tensors, self.path, self.rows, self.columns = tensors, path, _axis(n), _axis(k)
        self.class_name = "Linear"  # of the model's module, for configs that choose layers by it
        self.g_idx: np.ndarray | None = None  # the group of every column, where they are out of order

    @property
    def n(self) -> int:
        return self.rows.length

    @property
    def k(self) -> int:
        return self.columns.length

    def __contains__(self, name: str) -> bool:
        return f"{self.path}.{name}" in self.tensors

    def marker(self) -> str | None:
        """A tensor which shows that the layer is quantized, if it is."""
        if "weight" in self and self.dtype("weight") not in FLOATS:
            return "weight"
        return next((name for name in MARKERS if name in self), None)

    def names(self) -> tuple[str, str]:
        """Its path in the files and in the model. Where the two differ, a config may have either."""
        entry = self.tensors.entries[f"{self.path}.{self.marker()}"]
        return self.path if entry.stacked else entry.name.rpartition(".")[0], self.path

    def is_there(self) -> bool:
        return "weight" in self or self.marker() is not None

    def dtype(self, name: str) -> str:
        return self.tensors.entries[f"{self.path}.{name}"].dtype

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.tensors.entries[f"{self.path}.{name}"].shape if name in self else None

    def error(self, name: str, problem: str) -> ValueError:
        return self.tensors.error(f"{self.path}.{name}", problem)

    def refusal(self, problem: str) -> ValueError:
        """An error about the layer as a whole, under the name of its codes."""
        return self.error(self.marker() or "weight", problem)

    def widen(self, block: Block = (1, 1)) -> None:
        """Grows the window until it cuts no packed word and no such block. A reader begins with this."""
        self.rows, self.columns = (
            axis.widened(lcm(packed, max(side, 1)))
            for axis, side, packed in zip((self.rows, self.columns), block, _PACKED, strict=True)
        )

    def grid(self, block: Block) -> tuple[Axis, Axis]:
        """The sides of a tensor with an entry for each block. Shuffled columns may need any group."""
        columns = self.columns if self.g_idx is None else Axis.whole(self.columns.size)
        return self.rows.per(block[0]), columns.per(block[1])

    def check(self, name: str, sizes: tuple[int, ...], *dtypes: str) -> str:
        """Returns the tensor's full name."""
        # Writers differ on whether to keep an axis of length 1.
        squeezed = [tuple(size for size in sizes if size != 1), *([(1,)] if prod(sizes) == 1 else [])]
        self.tensors.check(key := f"{self.path}.{name}", dtypes, sizes, *squeezed)
        return key

    def take(self, name: str, shape: Shape, *dtypes: str) -> np.ndarray:
        axes = [_axis(side) for side in shape]
        key = self.check(name, tuple(axis.size for axis in axes), *dtypes)
        return self.tensors.read_part(key, *axes).reshape([axis.length for axis in axes])

    def scales(self, name: str, shape: Shape, dtypes: tuple[str, ...] = FLOAT_DTYPES) -> np.ndarray:
        """E8M0 scales come back as that type, even where they were saved as bytes."""
        scales = self.take(name, shape, *dtypes, *(["uint8"] if E8M0 in dtypes else []))
        scales = scales.view(E8M0) if scales.dtype == np.uint8 else scales
        if not np.isfinite(scales.astype(np.float32)).all():
            raise self.error(name, "holds NaN or inf")
        return scales

    def scalar(self, name: str) -> np.ndarray:
        """A scale for a whole tensor, as float32 of shape [1]."""
        scale = self.scales(name, (1,)).astype(np.float32)
        if not 2.0**-126 <= scale[0] <= 2.0**126:
            raise self.error(name, f"must be a positive, normal number, got {scale[0]}")
        return scale

    def fp8_codes(self) -> np.ndarray:
        codes = self.take("weight", (self.rows, self.columns), E4M3.name)
        if codes.view(np.int8).max() == 0x7F or codes.view(np.uint8).max() == 0xFF:
            raise self.error("weight", "holds NaN")
        return codes

    def fp4_codes(self) -> np.ndarray:
        return self.take("weight", (self.rows, self.columns.per(2)), "uint8", "int8").view(np.uint8)

    def first_of(self, *names: str) -> str:
        """The name that it has, of a tensor that writers spell in several ways."""
        return next((name for name in names if name in self), names[0])

    def stated_shape(self) -> list[int]:
        return self.take("weight_shape", (2,), "int64", "int32").tolist()

    def check_shape(self) -> None:
        if (shape := self.stated_shape()) != (sides := [self.rows.size, self.columns.size]):
            raise self.error("weight_shape", f"says {shape}, but the layer is {sides}")

    def read_group_order(self, name: str, group_size: int) -> None:
        """Sets `g_idx`, if the columns are shuffled."""
        k = self.columns.size
        g_idx = self.take(name, (k,), "int32", "int64")
        in_order = np.arange(k) // (k if group_size == WHOLE else group_size)
        if (np.sort(g_idx) != in_order).any():
            raise self.error(name, f"must be an order of the {k} columns in groups of {group_size}")
        self.g_idx = g_idx.astype(np.int32) if (g_idx != in_order).any() else None


def _axis(side: int | Axis) -> Axis:
    return side if isinstance(side, Axis) else Axis.whole(side)


class PlainWeight(NamedTuple):
    config: QuantConfig
    tensors: QuantTensors[np.ndarray]
    input_scale: np.ndarray | None = None
    g_idx: np.ndarray | None = None  # of all columns, even for a window
    scale_layout: ScaleLayout | None = None  # of parts that were joined

    def with_input_scale(self, scale: np.ndarray) -> "PlainWeight":
        return self._replace(config=get_config(self.config, input_scale=scale[0]), input_scale=scale)

    def with_zero_points(self) -> "PlainWeight":
        """GPTQ's layers lose theirs where all are 0, which need not be so in every part that is fused."""
        if self.tensors.zeros is not None or not self.config._scheme.is_affine:
            return self
        tensors = self.tensors._replace(zeros=np.zeros_like(self.tensors.scales, np.int8))
        return self._replace(config=get_config(self.config, symmetric=False), tensors=tensors)

    def named_as(self, own: QuantConfig | None, scale_dtype: str) -> "PlainWeight":
        """Under a layer's own config if that means the same numbers, so that it reloads in place.

        Files do not tell `wint8` with INT8 inputs from `w8a8`, nor how MX scales were rounded.
        """
        if own is None or _meaning(own) != _meaning(self.config):
            return self
        scales = self.tensors.scales
        if scales is not None and own._scheme != self.config._scheme:  # `w8a8` has widened them.
            with np.errstate(over="ignore"):
                cast = scales.astype(np.float32).astype(weight_format(own, scale_dtype).scale_dtype)
            scales = cast if np.array_equal(cast.astype(np.float32), scales.astype(np.float32)) else scales
        config = get_config(own, input_scale=self.config.input_scale)
        return self._replace(config=config, tensors=self.tensors._replace(scales=scales))

    def by_name(self) -> dict[str, np.ndarray]:
        """As in a layer's state dict."""
        names = "weight", self.config._scheme.scale_name, "weight_zero_point", "weight_outer_scale"
        arrays = zip(
            (*names, "input_scale", G_IDX), (*self.tensors, self.input_scale, self.g_idx), strict=True
        )
        return {name: array for name, array in arrays if array is not None}

    def can_fuse_with(self, other: "PlainWeight") -> bool:
        """Whether they differ only in their tensors, and in the value of a static input scale."""
        same_order = np.array_equal(np.asarray(self.g_idx), np.asarray(other.g_idx))
        return same_order and with_scale_of(self.config, other.config) == other.config

    def same_as(self, other: "PlainWeight") -> bool:
        pairs = zip(self.tensors.present(), other.tensors.present(), strict=True)
        alike = self.config == other.config and self.can_fuse_with(other)
        return alike and all(np.array_equal(*pair) for pair in pairs)


def integer_weight(
    layer: StoredLinear,
    bits: int,
    block: Block,
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    activations: str | None = None,
) -> PlainWeight:
    """`codes` are in the plain layout. `zeros` are signed, one to a byte."""
    name, group = f"wint{bits}", block[1]
    sizes = [size for size in SCHEMES[name].group_sizes if size != WHOLE and group % size == 0]
    if group not in sizes and layer.grid(block)[1].size == 1:
        group = WHOLE
    elif sizes:
        group = max(sizes)
    else:
        raise layer.refusal(f"has groups of {group}; only multiples of 32 are supported")
    if (bits, group, activations) == (8, WHOLE, "int8_per_token") and zeros is None:
        name, scales = "w8a8", scales.astype(np.float32)
    config = get_config(name, group_size=group, symmetric=zeros is None, activations=activations)
    scales = _refine(layer, scales, block, (1, group))
    zeros = None if zeros is None else _refine(layer, zeros, block, (1, group))
    g_idx = layer.g_idx
    if g_idx is not None:  # Each column's place once they are sorted by group gives its finer group too.
        g_idx = (g_idx.argsort(kind="stable").argsort() // group).astype(np.int32)
    return PlainWeight(config, QuantTensors(codes, scales, zeros), g_idx=g_idx)


def fp8_weight(
    layer: StoredLinear, block: Block, activations: str | None, scales: np.ndarray | None = None
) -> PlainWeight:
    """The scales are those of `weight_scale`, unless they are given."""
    scales = layer.scales("weight_scale", layer.grid(block)) if scales is None else scales
    if block == (WHOLE, WHOLE):
        name, finer = "tensor_wise_fp8", block
    elif block[1] == WHOLE:
        name, finer = "wfp8afp8" if activations else "wfp8", (1, WHOLE)
    elif block[0] % 128 == block[1] % 128 == 0:
        name, finer = "block_wise_fp8", (128, 128)
    else:
        raise layer.error("weight", f"has FP8 blocks of {list(block)}; only multiples of 128 are supported")
    scales = _refine(layer, scales.astype(np.float32), block, finer)
    return PlainWeight(get_config(name, activations=activations), QuantTensors(layer.fp8_codes(), scales))


def mx_weight(
    layer: StoredLinear, name: str, codes: np.ndarray, scale_name: str = "weight_scale", **options: Any
) -> PlainWeight:
    scales = layer.scales(scale_name, layer.grid((1, 32)), (E8M0,))
    return PlainWeight(get_config(name, **options), QuantTensors(codes, scales.view(np.uint8)))


def nvfp4_weight(
    layer: StoredLinear, codes: np.ndarray, outer: np.ndarray, activations: str | None
) -> PlainWeight:
    scales = layer.scales("weight_scale", layer.grid((1, 16)), (E4M3.name,))
    if (scales.astype(np.float32) < 0).any():
        raise layer.error("weight_scale", "holds a negative scale, which NVFP4 does not have")
    return PlainWeight(get_config("nvfp4", activations=activations), QuantTensors(codes, scales, outer=outer))


def dequantize(layer: StoredLinear, plain: PlainWeight) -> np.ndarray:
    """The float32 values of a layer that was read whole."""
    tensors, k = plain.tensors, layer.k
    assert tensors.scales is not None
    format = weight_format(plain.config, tensors.scales.dtype.name)
    if plain.g_idx is None:
        return dequantize_array(format, tensors, k)
    # An act-order weight is an ordinary one once its columns are sorted by group.
    order, bits = plain.g_idx.argsort(kind="stable"), format.element.bits
    codes = to_plain(from_plain(tensors.codes, bits, k).take(order, 1), bits)
    return dequantize_array(format, tensors._replace(codes=codes), k).take(order.argsort(), 1)


def _meaning(config: QuantConfig) -> tuple[Any, ...]:
    """All that decides a product, once the weight is quantized."""
    return replace(weight_format(config, "float32"), scale_rounding="floor"), activation_format(config)


def _refine(layer: StoredLinear, values: np.ndarray, block: Block, finer: Block) -> np.ndarray:
    """Repeats each block's value for the finer blocks that tile it."""
    for axis, count in enumerate(side.length for side in layer.grid(finer)):
        repeats = count if values.shape[axis] == 1 else block[axis] // finer[axis]
        values = values.take(np.arange(count) // repeats, axis)
    return values
