"""Kernels that write a matrix out element by element."""

import triton
import triton.language as tl

from shared_kernels.triton.kernels.numbers import NAN_BITS, bits_of, decode, float_of
from shared_kernels.triton.kernels.plain import (
    at,
    inside,
    load_outer,
    load_pairs,
    load_scales,
    load_zeros,
    own_tile,
)
from shared_kernels.triton.operands import Quantized, Strided


@triton.jit
def dequantize(
    matrix: Quantized,
    out: Strided,
    CODEC: tl.constexpr,
    SCALED: tl.constexpr,
    DENSE_ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows, start = own_tile(matrix.columns, HEIGHT, WIDTH)
    columns = start + tl.arange(0, WIDTH)[None, :]
    values = decode(load_pairs(matrix, rows, start, WIDTH, CODEC), CODEC, tl.float32)
    values *= 1.0 / CODEC.element.unit
    if CODEC.element.has_nan:
        values = float_of(tl.where(tl.abs(values) > CODEC.element.high, NAN_BITS, bits_of(values)))
    if CODEC.zero_point:
        values -= load_zeros(matrix, rows, columns, CODEC)
    if SCALED:
        values *= load_scales(matrix, rows, columns, CODEC)
    if CODEC.outer_scale:
        values *= load_outer(matrix, rows)
    tl.store(at(out, rows, columns, DENSE_ROWS), values, inside(matrix, rows, columns))


@triton.jit
def copy(
    source: tl.tensor,
    lengths: tl.tuple,
    strides: tl.tuple,
    out: Strided,
    columns: tl.tensor,
    count: tl.tensor,
    AXES: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """The source's axes come innermost first."""
    items = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)
    rest, offsets = items, items * 0
    for axis in tl.static_range(AXES - 1):
        offsets += rest % lengths[axis] * strides[axis]
        rest //= lengths[axis]
    values = tl.load(source + offsets + rest * strides[AXES - 1], items < count)
    tl.store(at(out, items // columns, items % columns, True), values, items < count)
