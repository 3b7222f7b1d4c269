"""Quantized tensors to a float matrix."""

import numpy as np

from shared_kernels.cpu.codecs import STEP
from shared_kernels.cpu.jit import Kernel
from shared_kernels.cpu.memory import (
    Matrix,
    check_writable,
    float_matrix,
    floats_at,
    is_column_major,
    load,
    store,
    transposed,
    write_row,
)
from shared_kernels.cpu.threads import Worker, claim, run, threads_for
from shared_kernels.cpu.weight import Weight, decode_row, describe, outer_scale
from shared_kernels.formats import Element, Format, QuantTensors

ROWS, COLUMNS = 32, 512  # of a tile, which is small enough to transpose in cache
PITCH = COLUMNS + STEP  # Not a power of two, so that a column spreads over the cache's sets.


def dequantize(format: Format, tensors: QuantTensors[np.ndarray], out: np.ndarray) -> None:
    """Fill `out`, `[N, K]` with any strides, with `(decode(code) - zero) * scale * outer` in float32."""
    target = float_matrix("out", out)
    check_writable(out)
    weight = describe(format, tensors, *out.shape)
    by_columns = is_column_major(target)
    arguments = weight, transposed(target) if by_columns else target, by_columns
    if out.size:
        scratch = (ROWS + 2) * PITCH
        run(_dequantize, format.element, *arguments, threads=threads_for(2 * out.size), scratch=scratch)


@Kernel
def _dequantize(element: Element, weight: Weight, out: Matrix, by_columns: int, worker: Worker) -> None:
    tile = floats_at(worker.scratch)
    spare = worker.scratch + 4 * ROWS * PITCH
    column = floats_at(spare)
    while True:
        top = claim(worker.counter) * ROWS
        if top >= weight.rows:
            return
        rows = min(ROWS, weight.rows - top)
        for start in range(0, weight.columns, COLUMNS):
            count = min(COLUMNS, weight.columns - start)
            for row in range(rows):
                values, outer = tile + row * PITCH, outer_scale(weight, top + row)
                decode_row(element, weight, top + row, start, start + count, values, spare)
                for k in range(0, count, STEP):
                    store(values + k, load(values + k) * outer)
                if not by_columns:
                    write_row(out, top + row, start, count, values)
            if by_columns:
                for k in range(count):
                    for row in range(rows):
                        column[row] = tile[row * PITCH + k]
                    write_row(out, start + k, top, rows, column)
