"""The prepacked layout, its inverse and its decoder.

A row is cut into spans of 128 codes, which are 64 pairs of neighbours. A word holds a pair's codes at the
same place in its two halves, so one shift and one mask free both. With W words to a span, word w has the
pairs w, w + W and so on. Every vendor's tensor cores want those in one thread, so no shuffle follows.

Four words of a row are a vector, and a line is the same vector of every row: `[spans, lines, rows, 4]`
words in all. Six-bit codes are a plane of four bits, then one of two. A plane has a line for each bit.

E4M3's NaN would double the cost of decoding, so a byte for each row, after the last line, marks those that
hold one. Scales and zero points are only transposed, so that those of neighbouring rows are neighbours.
"""

import triton
import triton.language as tl

from shared_kernels.triton import operands
from shared_kernels.triton.kernels.numbers import BOTH, NAN_BITS, decode, decode_scale, float_of
from shared_kernels.triton.kernels.plain import (
    at,
    block_of,
    flipped,
    inside,
    load_outer,
    load_pairs,
    own_tile,
    store_fields,
)
from shared_kernels.triton.operands import Quantized, Strided

SPAN = tl.constexpr(operands.SPAN)


@triton.jit
def _plane_at(
    packed: Quantized,
    rows: tl.tensor,
    start: tl.tensor,
    BITS: tl.constexpr,
    FIRST: tl.constexpr,
    PLANE: tl.constexpr,
) -> tl.tensor:
    """Addresses of the `[PLANE, rows * 4]` words that hold bits from FIRST of a span's codes.

    With an axis for rows, Triton would give neighbouring threads different lines, which share memory banks.
    """
    lines = start // SPAN * BITS + FIRST + tl.arange(0, PLANE)[:, None]
    words = tl.reshape(tl.minimum(rows, packed.rows - 1) * 4 + tl.arange(0, 4), (rows.shape[0] * 4,))
    starts = (packed.codes + lines * packed.code_stride).to(tl.pointer_type(tl.uint32))
    return starts + tl.max_contiguous(tl.multiple_of(words, 4), 4)


@triton.jit
def _load_plane(
    packed: Quantized,
    rows: tl.tensor,
    start: tl.tensor,
    BITS: tl.constexpr,
    FIRST: tl.constexpr,
    PLANE: tl.constexpr,
) -> tl.tensor:
    words = tl.load(_plane_at(packed, rows, start, BITS, FIRST, PLANE))
    # Shifts by a range would be shorter, but Triton then moves the codes through shared memory.
    for level in tl.static_range(3):
        if 8 >> level >= PLANE:
            words = tl.join(words, words >> (8 >> level))
    words = tl.permute(tl.reshape(words, (PLANE, rows.shape[0], 4, 16 // PLANE)), (1, 3, 0, 2))
    return (tl.reshape(words, (rows.shape[0], SPAN // 2)) & ((1 << PLANE) - 1) * BOTH) << FIRST


@triton.jit
def _store_plane(
    packed: Quantized,
    rows: tl.tensor,
    start: tl.tensor,
    pairs: tl.tensor,
    BITS: tl.constexpr,
    FIRST: tl.constexpr,
    PLANE: tl.constexpr,
) -> None:
    fields = tl.reshape(pairs >> FIRST & ((1 << PLANE) - 1) * BOTH, (rows.shape[0], 16 // PLANE, PLANE, 4))
    words = tl.sum(fields << PLANE * tl.arange(0, 16 // PLANE)[:, None, None], 1)
    words = tl.reshape(tl.permute(words, (1, 0, 2)), (PLANE, rows.shape[0] * 4))
    tl.store(_plane_at(packed, rows, start, BITS, FIRST, PLANE), words)


@triton.jit
def _load_span(packed: Quantized, rows: tl.tensor, start: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    pairs = _load_plane(packed, rows, start, BITS, 0, BITS // 4 * 4)
    if BITS == 6:
        pairs |= _load_plane(packed, rows, start, BITS, 4, 2)
    return pairs


@triton.jit
def _nan_marks_at(packed: Quantized, rows: tl.tensor) -> tl.tensor:
    lines = tl.cdiv(packed.columns, SPAN) * 8
    return packed.codes + lines * packed.code_stride + tl.minimum(rows, packed.rows - 1)


@triton.jit
def pack(plain: Quantized, packed: Quantized, CODEC: tl.constexpr, HEIGHT: tl.constexpr) -> None:
    BITS: tl.constexpr = CODEC.element.bits
    rows = tl.minimum(tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None], plain.rows - 1)
    carries = tl.zeros((HEIGHT, SPAN // 2), tl.uint32)
    for start in range(0, plain.columns, SPAN):
        left = plain.columns - start - 2 * tl.arange(0, SPAN // 2)
        exists = tl.where(left > 1, 0xFF * BOTH, tl.where(left > 0, 0xFF, 0))
        pairs = load_pairs(plain, rows, start, SPAN, CODEC) & exists | CODEC.element.middle * BOTH & ~exists
        carries |= (pairs & 0x7F * BOTH) + BOTH & 0x80 * BOTH  # Only NaN carries out of its magnitude.
        _store_plane(packed, rows, start, pairs, BITS, 0, BITS // 4 * 4)
        if BITS == 6:
            _store_plane(packed, rows, start, pairs, BITS, 4, 2)
    if CODEC.element.has_nan:
        tl.store(_nan_marks_at(packed, rows), (tl.max(carries, 1)[:, None] != 0).to(tl.uint8))


@triton.jit
def unpack(plain: Quantized, packed: Quantized, CODEC: tl.constexpr, HEIGHT: tl.constexpr) -> None:
    rows = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    for start in range(0, plain.columns, SPAN):
        pairs = flipped(_load_span(packed, rows, start, CODEC.element.bits), CODEC)
        fields = tl.interleave(pairs & 0xFF, pairs >> 16)
        fields = tl.where(start + tl.arange(0, SPAN) < plain.columns, fields, 0)
        store_fields(plain, rows, start, fields, CODEC.element.bits)


@triton.jit
def load_row_factors(packed: Quantized, rows: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """Any outer scale, and NaN for a row that holds one."""
    factors = load_outer(packed, rows) if CODEC.outer_scale else 1.0
    if CODEC.element.has_nan:
        factors += float_of(tl.load(_nan_marks_at(packed, rows)).to(tl.int32) * NAN_BITS)
    return factors


@triton.jit
def load_step_scales(packed: Quantized, rows: tl.tensor, column: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """The float32 scales of some rows at one column. Triton prefetches nothing narrower than a word."""
    STORED: tl.constexpr = packed.scales.pointer.dtype.element_ty
    PER_WORD: tl.constexpr = 32 // STORED.primitive_bitwidth
    band, block = block_of(packed, rows, column, CODEC)
    words = (packed.scales.pointer + block * packed.scales.column_stride).to(tl.pointer_type(tl.uint32))
    words = tl.load(words + band // PER_WORD) >> band % PER_WORD * STORED.primitive_bitwidth
    fields = words.to(tl.uint32 if PER_WORD == 1 else tl.uint16 if PER_WORD == 2 else tl.uint8)
    return decode_scale(fields.to(STORED, bitcast=True), CODEC)


@triton.jit
def _load_runs(
    packed: Quantized,
    tensor: Strided,
    rows: tl.tensor,
    start: tl.tensor,
    CODEC: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """The scale or zero point of each run of a span: `[rows, runs, 1]`."""
    rows, columns = rows[:, :, None], start + tl.arange(0, SPAN // RUN)[:, None] * RUN
    band, block = block_of(packed, rows, columns, CODEC)
    items = tensor.pointer + block * tensor.column_stride + (rows if CODEC.block_rows == 1 else band)
    return tl.load(items, rows < packed.rows, other=0)


@triton.jit
def load_weights(
    packed: Quantized,
    rows: tl.tensor,
    start: tl.tensor,
    CODEC: tl.constexpr,
    DTYPE: tl.constexpr,
    RUN: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tensor:
    """A span of `decode(code) - zero`, times the block's scale if SCALED, else in the element's unit.

    RUN divides the width of a block.
    """
    values = decode(_load_span(packed, rows, start, CODEC.element.bits), CODEC, DTYPE)
    values = tl.reshape(values, (rows.shape[0], SPAN // RUN, RUN))
    if CODEC.zero_point:
        values -= _load_runs(packed, packed.zeros, rows, start, CODEC, RUN).to(DTYPE) * CODEC.element.unit
    if SCALED:
        scales = decode_scale(_load_runs(packed, packed.scales, rows, start, CODEC, RUN), CODEC)
        values = values * (1.0 / CODEC.element.unit) * scales.to(DTYPE)
    return tl.reshape(values, (rows.shape[0], SPAN))


@triton.jit
def dequantize(
    packed: Quantized,
    first: tl.tensor,
    count: tl.tensor,
    out: Strided,
    CODEC: tl.constexpr,
    RUN: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Writes `count` rows, from the `first`."""
    rows, start = own_tile(packed.columns, HEIGHT, SPAN)
    columns = start + tl.arange(0, SPAN)[None, :]
    values = load_weights(packed, first + rows, start, CODEC, tl.float32, RUN, True)
    values *= load_row_factors(packed, first + rows, CODEC)
    tl.store(at(out, rows, columns, True), values, (rows < count) & inside(packed, first + rows, columns))
