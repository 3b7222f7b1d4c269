"""Re-expresses stored codes and scales in our schemes and plain layout. No value changes."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qlayers._checkpoints.formats.stored import Block, StoredLinear
from qlayers._config.config import QuantConfig, activation_format, get_config, weight_format
from qlayers._config.schemes import SCHEMES
from qlayers._weight.spec import G_IDX, WeightSpec
from shared_kernels.formats import E4M3, E8M0, WHOLE, QuantTensors


class Plain(NamedTuple):
    config: QuantConfig
    tensors: QuantTensors[np.ndarray]
    input_scale: np.ndarray | None = None
    g_idx: np.ndarray | None = None  # of all columns, even for a window

    def with_input_scale(self, scale: np.ndarray) -> "Plain":
        return self._replace(config=get_config(self.config, input_scale=scale[0]), input_scale=scale)

    def with_zero_points(self) -> "Plain":
        """GPTQ's layers lose theirs where all are 0, which need not be so in every part that is fused."""
        if self.tensors.zeros is not None or not self.config._scheme.is_affine:
            return self
        tensors = self.tensors._replace(zeros=np.zeros_like(self.tensors.scales, np.int8))
        return self._replace(config=get_config(self.config, symmetric=False), tensors=tensors)

    def named_as(self, own: QuantConfig | None, scale_dtype: str) -> "Plain":
        """Under a layer's own config if that means the same numbers, so that it reloads in place.

        Files do not tell `wint8` with INT8 inputs from `w8a8`, nor how MX scales were rounded.
        """
        if own is None or _meaning(own) != _meaning(self.config):
            return self
        scales = self.tensors.scales
        if scales is not None and own.name != self.config.name:  # `w8a8` has widened them
            with np.errstate(over="ignore"):
                cast = scales.astype(np.float32).astype(weight_format(own, scale_dtype).scale_dtype)
            scales = cast if np.array_equal(cast.astype(np.float32), scales.astype(np.float32)) else scales
        config = get_config(own, input_scale=self.config.input_scale)
        return self._replace(config=config, tensors=self.tensors._replace(scales=scales))

    def by_name(self, spec: WeightSpec) -> dict[str, np.ndarray]:
        beside = {"input_scale": self.input_scale, G_IDX: self.g_idx}
        return spec.by_name(self.tensors) | {
            name: array for name, array in beside.items() if array is not None
        }

    def can_fuse_with(self, other: "Plain") -> bool:
        """Whether they differ only in their tensors, and in the value of a static input scale."""
        one, another = (
            (
                get_config(p.config, input_scale=None),
                p.input_scale is None,
                p.g_idx is not None and p.g_idx.tobytes(),
            )
            for p in (self, other)
        )
        return one == another

    def same_as(self, other: "Plain") -> bool:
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
) -> Plain:
    """`codes` are in the plain layout. `zeros` are signed, one to a byte."""
    name, group = f"wint{bits}", block[1]
    sizes = [size for size in SCHEMES[name].group_sizes if size != WHOLE and group % size == 0]
    if group not in sizes and layer.grid(block)[1].size == 1:
        group = WHOLE
    elif sizes:
        group = max(sizes)
    else:
        raise layer.error(str(layer.mark()), f"has groups of {group}; only multiples of 32 are supported")
    if (bits, group, activations) == (8, WHOLE, "int8_per_token") and zeros is None:
        name, scales = "w8a8", scales.astype(np.float32)
    config = get_config(name, group_size=group, symmetric=zeros is None, activations=activations)
    scales = _refine(layer, scales, block, (1, group))
    zeros = None if zeros is None else _refine(layer, zeros, block, (1, group))
    g_idx = layer.g_idx
    if g_idx is not None:  # Each column's place once they are sorted by group gives its finer group too.
        g_idx = (g_idx.argsort(kind="stable").argsort() // group).astype(np.int32)
    return Plain(config, QuantTensors(codes, scales, zeros), g_idx=g_idx)


def fp8_weight(layer: StoredLinear, block: Block, scales: np.ndarray, activations: str | None) -> Plain:
    if block == (WHOLE, WHOLE):
        name, finer = "tensor_wise_fp8", block
    elif block[1] == WHOLE:
        name, finer = "wfp8afp8" if activations else "wfp8", (1, WHOLE)
    elif block[0] % 128 == block[1] % 128 == 0:
        name, finer = "block_wise_fp8", (128, 128)
    else:
        raise layer.error("weight", f"has FP8 blocks of {list(block)}; only multiples of 128 are supported")
    scales = _refine(layer, scales.astype(np.float32), block, finer)
    return Plain(get_config(name, activations=activations), QuantTensors(layer.fp8_codes(), scales))


def mx_weight(layer: StoredLinear, name: str, codes: np.ndarray, **options: Any) -> Plain:
    scales = layer.scales("weight_scale", layer.grid((1, 32)), (E8M0,))
    return Plain(get_config(name, **options), QuantTensors(codes, scales.view(np.uint8)))


def nvfp4_weight(layer: StoredLinear, codes: np.ndarray, outer: np.ndarray, activations: str | None) -> Plain:
    scales = layer.scales("weight_scale", layer.grid((1, 16)), (E4M3.name,))
    if (scales.astype(np.float32) < 0).any():
        raise layer.error("weight_scale", "holds a negative scale, which NVFP4 does not have")
    return Plain(get_config("nvfp4", activations=activations), QuantTensors(codes, scales, outer=outer))


def _meaning(config: QuantConfig) -> tuple[Any, ...]:
    """All that decides a product, once the weight is quantized."""
    return replace(weight_format(config, "float32"), scale_rounding="floor"), activation_format(config)


def _refine(layer: StoredLinear, values: np.ndarray, block: Block, finer: Block) -> np.ndarray:
    """Repeats each block's value for the finer blocks that tile it."""
    for axis, count in enumerate(layer.blocks(finer)):
        repeats = count if values.shape[axis] == 1 else block[axis] // finer[axis]
        values = values.take(np.arange(count) // repeats, axis)
    return values
