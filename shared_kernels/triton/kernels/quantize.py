"""A float matrix to quantized tensors, with the bytes of `shared_kernels.cpu.quantize`.

Each operation is one IEEE float32 operation, so these are compiled without fused multiply-adds.
A range is the bits of two magnitudes, `above` and `below` zero. Among bits, NaN is the largest.
"""

import triton
import triton.language as tl

from shared_kernels.triton.kernels.numbers import (
    INFINITY_BITS,
    bits_of,
    clamp,
    decode_scale,
    encode_float,
    encode_scale,
    float_of,
    nearest_float,
    nearest_integer,
)
from shared_kernels.triton.kernels.plain import (
    at,
    inside,
    load_outer,
    load_scales,
    load_zeros,
    own_tile,
    store_fields,
)
from shared_kernels.triton.operands import Quantized, Strided

SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def _load(
    source: Strided, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, DENSE_ROWS: tl.constexpr
) -> tl.tensor:
    return tl.load(at(source, rows, columns, DENSE_ROWS), mask, other=0.0).to(tl.float32)


@triton.jit
def _widen(above: tl.tensor, below: tl.tensor, values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bits = bits_of(values)
    return tl.maximum(above, bits), tl.maximum(below, tl.where(bits < 0, bits & 0x7FFFFFFF, 0))


@triton.jit
def _quotient(value: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(scale == 0, 0.0, tl.div_rn(value, scale))


@triton.jit
def find_extremes(
    source: Strided,
    n: tl.tensor,
    k: tl.tensor,
    extremes: tl.tensor,
    DENSE_ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each program writes the two ends of its share, so that `extremes` has the range of the source."""
    above = tl.zeros((HEIGHT, WIDTH), tl.int32)
    below = tl.zeros((HEIGHT, WIDTH), tl.int32)
    across = tl.cdiv(k, WIDTH)
    for tile in range(tl.program_id(0), tl.cdiv(n, HEIGHT) * across, tl.num_programs(0)):
        rows = tile // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
        columns = tile % across * WIDTH + tl.arange(0, WIDTH)[None, :]
        above, below = _widen(
            above, below, _load(source, rows, columns, (rows < n) & (columns < k), DENSE_ROWS)
        )
    tl.store(extremes + 2 * tl.program_id(0), tl.max(above))
    tl.store(extremes + 2 * tl.program_id(0) + 1, tl.max(below) | -(1 << 31))


@triton.jit
def _choose_scale(above: tl.tensor, below: tl.tensor, outer: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    largest = tl.maximum(above, below)
    if RULE.method == "symmetric":
        scale = tl.div_rn(float_of(above), RULE.high)
        if RULE.signed:
            scale = tl.maximum(scale, tl.div_rn(float_of(below), RULE.low))
        scale = tl.maximum(scale, RULE.smallest)
    elif RULE.method == "zero point":
        scale = tl.div_rn(float_of(above), RULE.high) + tl.div_rn(float_of(below), RULE.high)
    elif RULE.method == "power below":
        scale = float_of(tl.maximum((largest + RULE.carry >> 23) - RULE.top_exponent, 0) << 23)
    elif RULE.method == "power above":
        ratio = bits_of(tl.div_rn(float_of(largest), RULE.high))
        scale = float_of(tl.where(ratio > 1 << 22, ratio + 0x7FFFFF >> 23 << 23, 0))
    else:
        scale = tl.div_rn(tl.div_rn(float_of(largest), RULE.high), outer)
        scale = clamp(scale, 2.0**-6, 448.0)  # the normal numbers of E4M3
    return scale


@triton.jit
def find_scales(
    source: Strided,
    out: Quantized,
    values: Strided,
    eps: tl.tensor,
    CODEC: tl.constexpr,
    RULE: tl.constexpr,
    DENSE_ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUES: tl.constexpr,
    FINISHES: tl.constexpr,
) -> None:
    """A program takes BLOCKS blocks that lie side by side, and reads HEIGHT by WIDTH of each at a time.

    If it FINISHES, it goes on to their VALUES, or else to their codes.
    """
    height = out.rows if CODEC.block_rows == 0 else CODEC.block_rows
    width = out.columns if CODEC.block_columns == 0 else CODEC.block_columns
    across = tl.cdiv(out.columns, width * BLOCKS)
    band, block = tl.program_id(0) // across, tl.program_id(0) % across * BLOCKS + tl.arange(0, BLOCKS)
    lanes = tl.arange(0, HEIGHT * WIDTH)[None, :]
    aboves = tl.zeros((BLOCKS, HEIGHT * WIDTH), tl.int32)
    belows = tl.zeros((BLOCKS, HEIGHT * WIDTH), tl.int32)
    for top in range(0, height, HEIGHT):
        for left in range(0, width, WIDTH):
            down, right = top + lanes // WIDTH, left + lanes % WIDTH
            rows, columns = band * height + down, block[:, None] * width + right
            mask = (down < height) & (right < width) & inside(out, rows, columns)
            tile = _load(source, rows, columns, mask, DENSE_ROWS)
            aboves, belows = _widen(aboves, belows, tile if RULE.signed else tl.abs(tile))
    above = tl.maximum(tl.max(aboves, 1), bits_of(eps))
    below = tl.max(belows, 1) if RULE.signed else above

    exists = block * width < out.columns
    outer = load_outer(out, band * height) if CODEC.outer_scale else 1.0
    finite = tl.maximum(above, below) < INFINITY_BITS
    stored = encode_scale(_choose_scale(above, below, outer, RULE), finite, CODEC)
    if VALUES != "scaled":
        tl.store(at(out.scales, band, block, False), stored, exists)
    if CODEC.zero_point:
        HALF: tl.constexpr = 1 << CODEC.element.bits - 1
        zero = nearest_integer(_quotient(float_of(below), decode_scale(stored, CODEC))) - HALF
        tl.store(at(out.zeros, band, block, False), tl.where(finite, tl.minimum(zero, HALF - 1), 0), exists)
    if FINISHES:
        scale = decode_scale(stored, CODEC)[:, None]
        for left in range(0, width, WIDTH):
            columns = block[:, None] * width + left + lanes
            mask = (left + lanes < width) & (columns < out.columns)
            tile = _load(source, band, columns, mask, DENSE_ROWS)
            if VALUES is None:
                fields = _fields(tile, scale, 0, outer, CODEC, RULE).to(tl.uint8)
                tl.store(out.codes + band * out.code_stride + columns, fields, mask)
            else:
                tile = _values(tile, scale, outer, CODEC, RULE, VALUES)
                tl.store(at(values, band, columns, True), tile, mask)


@triton.jit
def _unscale(values: tl.tensor, scale: tl.tensor, outer: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    if RULE.method == "power below":
        ratios = tl.div_rn(values, tl.where(scale < SMALLEST_NORMAL, SMALLEST_NORMAL, scale))
    elif RULE.method == "power above":
        ratios = tl.div_rn(values, tl.where(scale < SMALLEST_NORMAL, 1.0, scale))
    elif RULE.method == "two level":
        ratios = tl.where(scale == 0, 0.0, values * tl.div_rn(tl.div_rn(1.0, outer), scale))
    else:
        ratios = _quotient(values, scale)
    return ratios


@triton.jit
def _fields(
    values: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    outer: tl.tensor,
    CODEC: tl.constexpr,
    RULE: tl.constexpr,
) -> tl.tensor:
    ELEMENT: tl.constexpr = CODEC.element
    ratios = _unscale(values, scale, outer, RULE)
    if ELEMENT.exponent != 0:
        fields = tl.where(scale != scale, 0, encode_float(ratios, ELEMENT))
    else:
        if CODEC.zero_point:
            codes = clamp(nearest_integer(ratios) + zero, -ELEMENT.middle, ELEMENT.middle - 1)
        else:
            codes = nearest_integer(clamp(ratios, ELEMENT.low, ELEMENT.high))
        fields = tl.where(ratios != ratios, 0, codes) + ELEMENT.bias
    return fields


@triton.jit
def _values(
    source: tl.tensor,
    scale: tl.tensor,
    outer: tl.tensor,
    CODEC: tl.constexpr,
    RULE: tl.constexpr,
    VALUES: tl.constexpr,
) -> tl.tensor:
    """What the codes of activations would stand for. Unless VALUES is "scaled", without the float32 scale."""
    ELEMENT: tl.constexpr = CODEC.element
    if ELEMENT.exponent != 0:
        values = tl.where(scale != scale, 0.0, nearest_float(_unscale(source, scale, outer, RULE), ELEMENT))
    else:
        values = (_fields(source, scale, 0, outer, CODEC, RULE) - CODEC.element.bias).to(tl.float32)
    if VALUES == "scaled":
        values = values * scale * outer
    elif CODEC.outer_scale:
        values *= scale
    return values


@triton.jit
def find_codes(
    source: Strided,
    out: Quantized,
    values: Strided,
    CODEC: tl.constexpr,
    RULE: tl.constexpr,
    DENSE_ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """With VALUES, it writes those and not the codes."""
    rows, start = own_tile(out.columns, HEIGHT, WIDTH)
    columns = start + tl.arange(0, WIDTH)[None, :]
    mask, scale = inside(out, rows, columns), load_scales(out, rows, columns, CODEC)
    outer = load_outer(out, rows) if CODEC.outer_scale else 1.0
    tile = _load(source, rows, columns, mask, DENSE_ROWS)
    if VALUES is None:
        zero = load_zeros(out, rows, columns, CODEC) if CODEC.zero_point else 0
        fields = _fields(tile, scale, zero, outer, CODEC, RULE)
        store_fields(out, rows, start, tl.where(mask, fields, 0), CODEC.element.bits)
    else:
        tl.store(at(values, rows, columns, True), _values(tile, scale, outer, CODEC, RULE, VALUES), mask)
