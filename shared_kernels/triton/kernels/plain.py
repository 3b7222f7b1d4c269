"""Reads and writes tiles of the plain layout.

`rows` is a column of indices, `[R, 1]`. A tile of codes starts at a multiple of its width.
"""

import triton
import triton.language as tl

from shared_kernels.triton.kernels.numbers import BOTH, decode_scale
from shared_kernels.triton.operands import Quantized, Strided


@triton.jit
def at(matrix: Strided, rows: tl.tensor, columns: tl.tensor, DENSE_ROWS: tl.constexpr) -> tl.tensor:
    offsets = columns if DENSE_ROWS else columns * matrix.column_stride
    return matrix.pointer + rows * matrix.row_stride + offsets


@triton.jit
def own_tile(columns: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows and the first column of this program's tile."""
    across = tl.cdiv(columns, WIDTH)
    tile = tl.program_id(0)
    return tile // across * HEIGHT + tl.arange(0, HEIGHT)[:, None], tile % across * WIDTH


@triton.jit
def inside(matrix: Quantized, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return (rows < matrix.rows) & (columns < matrix.columns)


@triton.jit
def _block_along(index: tl.tensor, length: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    # Past an edge the last block is read again, which costs less than a mask.
    return index * 0 if SIDE == 0 else tl.minimum(index, length - 1) // SIDE


@triton.jit
def block_of(
    matrix: Quantized, rows: tl.tensor, columns: tl.tensor, CODEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    band = _block_along(rows, matrix.rows, CODEC.block_rows)
    return band, _block_along(columns, matrix.columns, CODEC.block_columns)


@triton.jit
def load_scales(matrix: Quantized, rows: tl.tensor, columns: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """The float32 scales of the elements at these indices, which may have any shapes."""
    band, block = block_of(matrix, rows, columns, CODEC)
    return decode_scale(tl.load(at(matrix.scales, band, block, False)), CODEC)


@triton.jit
def load_zeros(matrix: Quantized, rows: tl.tensor, columns: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    band, block = block_of(matrix, rows, columns, CODEC)
    return tl.load(at(matrix.zeros, band, block, False))


@triton.jit
def load_outer(matrix: Quantized, rows: tl.tensor) -> tl.tensor:
    return tl.load(matrix.outer + tl.minimum(rows, matrix.rows - 1) * matrix.outer_stride)


@triton.jit
def _bytes_at(
    matrix: Quantized, rows: tl.tensor, places: tl.tensor, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Addresses of bytes of codes, and which of them exist."""
    if BITS == 8:
        exists = places < matrix.columns
    elif BITS == 4:
        exists = places * 2 < matrix.columns
    else:
        exists = places * 4 < matrix.columns * 3
    return matrix.codes + rows * matrix.code_stride + places[None, :], (rows < matrix.rows) & exists[None, :]


@triton.jit
def _load_bytes(matrix: Quantized, rows: tl.tensor, places: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    addresses, mask = _bytes_at(matrix, rows, places, BITS)
    return tl.load(addresses, mask, other=0)


@triton.jit
def _store_bytes(
    matrix: Quantized, rows: tl.tensor, places: tl.tensor, values: tl.tensor, BITS: tl.constexpr
) -> None:
    addresses, mask = _bytes_at(matrix, rows, places, BITS)
    tl.store(addresses, values.to(tl.uint8), mask)


@triton.jit
def _deinterleave(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def load_pairs(
    matrix: Quantized, rows: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, CODEC: tl.constexpr
) -> tl.tensor:
    """A tile of codes as `decode` takes them. They are finite past the edges."""
    BITS: tl.constexpr = CODEC.element.bits
    if BITS == 8:
        fields = _load_bytes(matrix, rows, start + tl.arange(0, WIDTH), BITS)
    elif BITS == 4:
        pairs = _load_bytes(matrix, rows, start // WIDTH * (WIDTH // 2) + tl.arange(0, WIDTH // 2), BITS)
        fields = tl.interleave(pairs & 15, pairs >> 4)
    else:
        places = (start // 4 + tl.arange(0, WIDTH // 4)) * 3
        low = _load_bytes(matrix, rows, places, BITS)
        middle = _load_bytes(matrix, rows, places + 1, BITS)
        high = _load_bytes(matrix, rows, places + 2, BITS)
        evens = tl.interleave(low, middle >> 4 | high << 4)
        odds = tl.interleave(low >> 6 | middle << 2, high >> 2)
        fields = tl.interleave(evens, odds) & 63
    evens, odds = _deinterleave(fields.to(tl.uint32))
    return flipped(evens | odds << 16, CODEC)


@triton.jit
def flipped(pairs: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """Makes signed integers unsigned ones with an offset, and back."""
    return pairs ^ CODEC.element.middle * BOTH if CODEC.element.bias == 0 else pairs


@triton.jit
def load_numbers(matrix: Quantized, rows: tl.tensor, columns: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """A tile of floats, or of 8-bit codes without their scales, with zeros past the edges."""
    starts = matrix.codes + rows * matrix.code_stride
    if CODEC.element.bits == 8:
        numbers = starts.to(tl.pointer_type(tl.int8 if CODEC.element.exponent == 0 else tl.float8e4nv))
    elif CODEC.element.bits == 32:
        numbers = starts.to(tl.pointer_type(tl.float32))
    elif CODEC.element.exponent == 8:
        numbers = starts.to(tl.pointer_type(tl.bfloat16))
    else:
        numbers = starts.to(tl.pointer_type(tl.float16))
    return tl.load(numbers + columns, inside(matrix, rows, columns), other=0.0)


@triton.jit
def store_fields(
    matrix: Quantized, rows: tl.tensor, start: tl.tensor, fields: tl.tensor, BITS: tl.constexpr
) -> None:
    """Writes a tile of int32 fields as bit streams."""
    WIDTH: tl.constexpr = fields.shape[1]
    if BITS == 8:
        _store_bytes(matrix, rows, start + tl.arange(0, WIDTH), fields, BITS)
    else:
        evens, odds = _deinterleave(fields)
        pairs = evens | odds << BITS
        if BITS == 4:
            _store_bytes(matrix, rows, start // WIDTH * (WIDTH // 2) + tl.arange(0, WIDTH // 2), pairs, BITS)
        else:
            first, second = _deinterleave(pairs)
            places = (start // 4 + tl.arange(0, WIDTH // 4)) * 3
            for byte in tl.static_range(3):
                _store_bytes(matrix, rows, places + byte, (first | second << 12) >> 8 * byte, BITS)
