"""The variant and the tile of each kernel. Sizes and strides are never part of a variant."""

from dataclasses import replace
from functools import cache
from math import gcd
from typing import NamedTuple

from shared_kernels.epilogue import Curve
from shared_kernels.formats import E2M1, E4M3, WHOLE, Format
from shared_kernels.triton.codec import Rule, codec
from shared_kernels.triton.compiler import Program
from shared_kernels.triton.operands import POINTERS, Distances, Mapping, Strided, quantized_type, strided_type

TILE = {"HEIGHT": 4, "WIDTH": 256}  # of the kernels that treat each element alone
ITEMS = TILE["HEIGHT"] * TILE["WIDTH"]
_SHORTEST_STEP = 32  # a 16-bit dot of 16 unpacked nibbles gives wrong sums on Triton 3.6


class GemmTile(NamedTuple):
    tokens: int
    outputs: int
    longest_step: int
    warps: int


# Few tokens get narrow tiles, so that there are enough of them to fill the device.
_TENSOR_CORE_TILES = (GemmTile(16, 32, 256, 4), GemmTile(64, 64, 128, 4), GemmTile(128, 128, 64, 8))
_FLOAT32_TILES = (GemmTile(16, 32, 32, 4), GemmTile(32, 64, 16, 4))


@cache
def find_extremes(dtype: str, aligned: bool) -> Program:
    types = strided_type(dtype, aligned), "i32", "i32:32" if aligned else "i32", "*i32"
    return Program("quantize.find_extremes", types, {"DENSE_ROWS": aligned, **TILE})


@cache
def find_scales(format: Format, rule: Rule, dtype: str, aligned: bool) -> Program:
    rows, columns = (ITEMS if side == WHOLE else 1 << (side - 1).bit_length() for side in format.block)
    width = min(columns, ITEMS)
    height = min(rows, ITEMS // width)
    tile = {"BLOCKS": ITEMS // (height * width), "HEIGHT": height, "WIDTH": width}
    width_type = "i32:16" if aligned and fits_steps(format) else "i32"
    types = strided_type(dtype, aligned), quantized_type(format, aligned), "i32", width_type, "fp32"
    constants = {"CODEC": codec(format), "RULE": rule, "DENSE_ROWS": aligned, **tile}
    return Program("quantize.find_scales", types, constants)


@cache
def find_codes(format: Format, rule: Rule, dtype: str, aligned: bool) -> Program:
    types = strided_type(dtype, aligned), quantized_type(format, aligned)
    constants = {"CODEC": codec(format), "RULE": rule, "DENSE_ROWS": aligned, **TILE}
    return Program("quantize.find_codes", types, constants)


@cache
def dequantize(format: Format, dtype: str, aligned: bool, ptx: int) -> Program:
    types = quantized_type(format, aligned), strided_type(dtype, aligned)
    return Program("convert.dequantize", types, {"CODEC": codec(format, ptx), "DENSE_ROWS": aligned, **TILE})


@cache
def copy(item_bytes: int, axes: int) -> Program:
    pointer, per_axis = f"*i{8 * item_bytes}", ("i64",) * axes
    types = pointer, per_axis, per_axis, Strided(pointer, "i64", "i64"), "i64", "i64"
    return Program("convert.copy", types, {"AXES": axes, "ITEMS": ITEMS})


def fits_steps(format: Format) -> bool:
    """Whether K can be cut into steps for a dot that each lie within one block."""
    return format.block[1] == WHOLE or format.block[1] % _SHORTEST_STEP == 0


def _scaled_is_exact(format: Format) -> bool:
    return format.element == E2M1 and format.scale_dtype == E4M3.name


def takes_codes(format: Format, x: Format) -> bool:
    """Whether a GEMM reads such activations as they are."""
    plain_bytes = x.element.bits == 8 and not (x.zero_point or x.outer_scale)
    by_token = x.block[0] == 1 or x.block == (WHOLE, WHOLE)
    return plain_bytes and by_token and fits_steps(x) and fits_steps(format) and format.element.bits <= 8


def gemm_tiles(format: Format, x: str | Format) -> tuple[GemmTile, ...]:
    """From the smallest to the largest. `x` is the dtype of float activations, or the format of others."""
    in_16_bits = x != "float32" and (fits_steps(format) or _scaled_is_exact(format))
    return _TENSOR_CORE_TILES if in_16_bits else _FLOAT32_TILES


@cache
def gemm(format: Format, x: str | Format, out_dtype: str, tile: GemmTile, aligned: bool, ptx: int) -> Program:
    """`aligned` speaks of the weight and of K. The rows of x always are."""
    step = tile.longest_step // (
        2 if format.element.bits == 32 and x != "float32" else 1
    )  # for shared memory
    for side in (format, x):
        if isinstance(side, Format) and side.block[1] != WHOLE and fits_steps(side):
            step = gcd(step, side.block[1])
    weight = quantized_type(format, aligned)
    if isinstance(x, Format):
        x_type: tuple = quantized_type(x, True)._replace(columns=weight.columns)
    else:
        x_type = strided_type(x, True)
    constants = {
        "X_CODEC": codec(x, ptx) if isinstance(x, Format) else None,
        "CODEC": codec(format, ptx),
        "SCALE_FIRST": not fits_steps(format),
        "SCALED_IS_EXACT": _scaled_is_exact(format),
        "TOKENS": tile.tokens,
        "OUTPUTS": tile.outputs,
        "STEP": step,
    }
    types = x_type, "i32", POINTERS[out_dtype], "i32", POINTERS[out_dtype], weight
    return Program("gemm.gemm", types, constants, tile.warps, stages=3, fused_multiply_add=True)


def mapped_tile(format: Format, x: str | Format, width: int) -> GemmTile:
    tiles = gemm_tiles(format, x)
    return next((tile for tile in tiles if width <= tile.tokens), tiles[-1])._replace(tokens=width)


@cache
def mapped_gemm(
    format: Format,
    x: str | Format,
    out_dtype: str,
    gate: Curve | None,
    width: int,
    aligned: bool,
    ptx: int,
) -> Program:
    """`aligned` speaks of every expert."""
    dense = gemm(format, x, out_dtype, mapped_tile(format, x, width), aligned, ptx)
    x_type, tokens, _, _, y, weight = dense.types
    mapping = Mapping("*i32", "*i32", "i32", "i32", "i64", "i64", "i64")
    distances = Distances(weight.code_stride, "i64", "i64", "i64")
    types = x_type, tokens, mapping, "fp32", y, weight, distances
    return replace(
        dense, kernel="mapped.mapped_gemm", types=types, constants={**dense.constants, "GATE": gate}
    )
