"""A quantized matrix as kernels see it, and the decoder that they share."""

from functools import lru_cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from shared_kernels.cpu.codecs import STEP, load_codes
from shared_kernels.cpu.jit import helper, traced
from shared_kernels.cpu.memory import (
    ABSENT,
    Matrix,
    address_of,
    copy_bytes,
    floats_at,
    keep,
    matrix,
    read_row,
    store,
)
from shared_kernels.cpu.simd import Pointer, Value
from shared_kernels.formats import Element, Format, QuantTensors


class Weight(NamedTuple):
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    codes: int  # address
    row_stride: int  # of the codes, in bytes
    scales: Matrix
    zeros: Matrix
    outer: int  # address of float32s, or 0
    outer_stride: int  # 0 when all rows share one


@lru_cache(maxsize=1024)
def _layout(format: Format, n: int, k: int) -> tuple[tuple[int, int], QuantTensors]:
    rows, columns = format.block_shape(n, k)
    if columns >= k:  # A lone block may as well end on a whole step.
        columns = (k // STEP + 1) * STEP
    specs = format.tensor_specs(n, k)
    return (rows, columns), specs.map(lambda s: (s.shape, np.dtype(getattr(ml_dtypes, s.dtype, s.dtype))))


def describe(format: Format, tensors: QuantTensors[np.ndarray], n: int, k: int) -> Weight:
    """Kernels trust addresses, so this refuses tensors that are not those of an `[n, k]` matrix."""
    block, layout = _layout(format, n, k)
    codes, scales, zeros, outer = tensors
    given = tuple([None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors])
    if given != layout and not (layout.outer and given == (*layout[:3], ((n,), np.float32))):
        name, expected, actual = next(
            p for p in zip(QuantTensors._fields, layout, given, strict=True) if p[1] != p[2]
        )
        raise ValueError(f"expected {name} of a [{n}, {k}] matrix to be {expected}, got {actual}")
    if codes.strides[1] != 1 and codes.shape[1] > 1 and n:
        raise ValueError(f"expected codes with contiguous rows, got strides {codes.strides}")
    assert scales is not None
    return Weight(
        n,
        k,
        *block,
        address_of(codes),
        codes.strides[0],
        matrix(scales),
        ABSENT if zeros is None else matrix(zeros),
        0 if outer is None else address_of(outer),
        0 if outer is None or len(outer) == 1 else outer.strides[0],
    )


@traced
def bytes_for(element: Element, count: Value) -> Value:
    return count * element.bits + 7 >> 3


@traced
def stored_zero(element: Element, zero: Value) -> Value:
    """The field that decodes to 0 under a zero point."""
    return zero + element.offset


@traced
def decode_step(element: Element, address: Value, scale: Value, zero: Value) -> Value:
    """`zero` is a `stored_zero`."""
    codes = load_codes(element, address)
    return (codes - zero if element.is_integer else codes) * scale


@helper
def outer_scale(weight: Weight, row: int) -> np.float32:
    return floats_at(weight.outer + row * weight.outer_stride)[0] if weight.outer else np.float32(1)


@helper
def read_blocks(weight: Weight, row: int, first: int, count: int, scales: Pointer, zeros: Pointer) -> None:
    """The scales and zero points of `count` blocks along a row."""
    block_row = row if weight.block_rows == 1 else row // weight.block_rows
    read_row(weight.scales, block_row, first, count, scales)
    if weight.zeros.address:
        read_row(weight.zeros, block_row, first, count, zeros)


@helper
def decode_row(
    element: Element, weight: Weight, row: int, start: int, stop: int, out: Pointer, scratch: int
) -> None:
    """Columns `start` to `stop` before the outer scale, padded with zeros to a whole step.

    `start` is a whole number of steps. `scratch` is the address of `2 * (stop - start) + STEP` floats.
    """
    width, count = weight.block_columns, stop - start
    first = start // width
    blocks = (stop - 1) // width + 1 - first
    scales = floats_at(scratch) + STEP
    zeros = scales + blocks
    read_blocks(weight, row, first, blocks, scales, zeros)

    codes = weight.codes + row * weight.row_stride + bytes_for(element, start)
    whole_steps, step_bytes = count & -STEP, bytes_for(element, STEP)
    straddles = width % STEP != 0  # Steps cross blocks, so scaling has to wait.
    scale, zero, k = np.float32(1), np.float32(0), 0
    for block in range(blocks):
        if not straddles:
            scale = scales[block]
            zero = zeros[block] if weight.zeros.address else zero
        end = min((first + block + 1) * width - start, whole_steps)
        while k < end:
            store(out + k, decode_step(element, codes, scale, stored_zero(element, zero)))
            k += STEP
            codes += step_bytes
    if k < count:  # A whole step would read past the row.
        copy_bytes(scratch, codes, bytes_for(element, count - k))
        store(out + k, keep(decode_step(element, scratch, scale, stored_zero(element, zero)), count - k))

    if straddles:
        for block in range(blocks):
            zero = zeros[block] if weight.zeros.address else zero
            edge = (first + block) * width - start
            for k in range(max(edge, 0), min(edge + width, count)):
                out[k] = (out[k] - zero) * scales[block]
