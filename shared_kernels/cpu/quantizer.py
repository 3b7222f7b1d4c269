"""A float matrix to quantized tensors, in two passes: one for the scales and one for the codes."""

from typing import Literal, NamedTuple

import numpy as np

from shared_kernels.cpu.codecs import STEP, store_fields, to_small_float
from shared_kernels.cpu.jit import Kernel, helper, traced
from shared_kernels.cpu.memory import (
    ABSENT,
    Matrix,
    check_writable,
    copy_bytes,
    float_matrix,
    floats_at,
    is_column_major,
    keep,
    load,
    matrix,
    prefetch,
    read_row,
    splat,
    store,
    transposed,
    write_row,
)
from shared_kernels.cpu.scales import (
    POWER_ABOVE,
    POWER_BELOW,
    SMALLEST_OUTER,
    SYMMETRIC,
    TWO_LEVEL,
    Rule,
    choose,
    larger,
    quotient,
    rule_for,
)
from shared_kernels.cpu.simd import I32, Pointer, Value, clamp, fold, is_nan, math, maximum, switch, where
from shared_kernels.cpu.threads import Worker, claim, run, threads_for
from shared_kernels.cpu.weight import Weight, bytes_for, describe, outer_scale, read_blocks
from shared_kernels.formats import E4M3, Element, Format, QuantTensors, round_up

STRIP = 32  # Rows of a task. In a column-major source they span whole cache lines.


class Source(NamedTuple):
    lines: Matrix  # the matrix, or its transpose if `by_columns`
    by_columns: int
    pitch: int  # floats from one row to the next in scratch
    staged: int  # floats of scratch that `_fetch` needs


def quantize(
    format: Format,
    source: np.ndarray,
    out: QuantTensors[np.ndarray],
    *,
    given: Literal["nothing", "outer", "scales"] = "nothing",
    eps: float = 0.0,
) -> None:
    """Fill `out` from `source`, `[N, K]` with any strides.

    `given` says which scales `out` holds already: none, the outer one, or all, with the zero points.
    `eps` is a floor on a block's largest magnitude. A block with NaN or inf gets a NaN scale.
    """
    if given not in ("nothing", "outer", "scales"):
        raise ValueError(f"expected given to be 'nothing', 'outer' or 'scales', got {given!r}")
    values, rule = float_matrix("source", source), rule_for(format)
    check_writable(*out[: 1 if given == "scales" else 3 if given == "outer" else 4])
    n, k = source.shape
    weight = describe(format, out, n, k)
    pitch = round_up(k, 2 * STEP) + STEP  # An odd number of cache lines spreads a column over the sets.
    if is_column_major(values):
        reader = Source(transposed(values), True, pitch, STRIP * pitch + STRIP)
    else:
        reader = Source(values, False, pitch, pitch)
    resources = {"threads": threads_for(4 * n * k), "scratch": reader.staged + 4 * pitch + STEP}

    if given == "nothing" and out.outer is not None:
        # The outer scale is that of one block, whose codes span the block scales times the elements.
        span, outer = E4M3.high * format.element.high, np.empty((1, 1), np.float32)
        whole = Weight(n, k, max(n, 1), max(k, 1), 0, 0, matrix(outer), ABSENT, 0, 0)
        run(_find_scales, None, reader, whole, Rule(SYMMETRIC, span, span), eps, **resources)
        out.outer[:] = np.maximum(outer[0], SMALLEST_OUTER)
    assert out.scales is not None
    if given != "scales" and out.scales.size:
        run(_find_scales, None, reader, weight, rule, eps, **resources)
    if source.size:
        run(_find_codes, format.element, reader, weight, rule.method, **resources)


@helper
def _fetch(source: Source, row: int, top: int, bottom: int, staged: Pointer) -> Pointer:
    """A row as float32. The rows from `top` to `bottom` must be fetched in order."""
    lines = source.lines
    if not source.by_columns:
        read_row(lines, row, np.int64(0), lines.columns, staged)
        return staged
    place = (row - top) % STRIP
    if place == 0:
        count, column = min(STRIP, bottom - row), staged + STRIP * source.pitch
        for k in range(lines.rows):
            ahead = lines.address + (k + 8) * lines.row_stride + row * lines.column_stride
            prefetch(ahead)
            prefetch(ahead + (STRIP - 1) * lines.column_stride)
            read_row(lines, k, row, count, column)
            for i in range(count):
                staged[i * source.pitch + k] = column[i]
    return staged + place * source.pitch


@traced
def _negated(value: Value) -> Value:
    """Flips the sign of a NaN too, so that `larger` sees it on one side or the other."""
    return (value.view(I32) ^ -(2**31)).view(value.dtype)


@traced
def _largest(value: Value, floor: Value) -> Value:
    return larger(fold(value, larger).lane(0), floor)


@Kernel
def _find_scales(_: None, source: Source, weight: Weight, rule: Rule, eps: float, worker: Worker) -> None:
    staged, blocks, origin = floats_at(worker.scratch), weight.scales.columns, np.int64(0)
    aboves = staged + source.staged
    belows = aboves + source.pitch
    height, width = weight.block_rows, weight.block_columns
    bands = max(STRIP // height, 1)  # rows of blocks in a task

    while True:
        first = claim(worker.counter) * bands
        if first >= weight.scales.rows:
            return
        top, bottom = first * height, min((first + bands) * height, weight.rows)
        for band in range(first, min(first + bands, weight.scales.rows)):
            for block in range(0, blocks, STEP):
                store(aboves + block, larger(splat(0), eps))
                store(belows + block, splat(0))
            for row in range(band * height, min((band + 1) * height, bottom)):
                values = _fetch(source, row, top, bottom, staged)
                for block in range(blocks):
                    k, end = block * width, min((block + 1) * width, weight.columns)
                    above = below = splat(0)
                    while k < end:
                        step = load(values + k)
                        if k + STEP > end:
                            step = keep(step, end - k)
                        above, below = larger(above, step), larger(below, _negated(step))
                        k += STEP
                    aboves[block] = _largest(above, aboves[block])
                    belows[block] = _largest(below, belows[block])
            choose(rule, outer_scale(weight, band * height), blocks, aboves, belows)
            write_row(weight.scales, band, origin, blocks, aboves)
            if weight.zeros.address:
                write_row(weight.zeros, band, origin, blocks, belows)


@traced
def _unscale(values: Value, scale: Value, outer: Value, method: Value) -> Value:
    """MX and NVFP4 take the forms that give the same bytes as torchao."""

    def emit(case: int) -> Value:
        if case == POWER_BELOW:
            return values / maximum(scale, 2.0**-126)
        if case == POWER_ABOVE:
            return values / where(scale < 2.0**-126, 1, scale)
        if case == TWO_LEVEL:
            return where(scale.equals(0), 0, values * (scale.like(outer.like(1) / outer) / scale))
        return quotient(values, scale)

    return switch(method, (SYMMETRIC, POWER_BELOW, POWER_ABOVE, TWO_LEVEL), emit)


@traced
def _encode(element: Element, values: Value, scale: Value, zero: Value, has_zero: Value) -> Value:
    if not element.is_integer:
        return where(is_nan(scale), 0, to_small_float(element, values))
    low = where(has_zero > 0, -(2 ** (element.bits - 1)), values.like(element.low))
    codes = clamp(math("rint", values) + zero, low, element.high)
    return where(is_nan(values), 0, codes).to(I32) + element.offset


_store_fields = traced(store_fields)


@Kernel
def _find_codes(element: Element, source: Source, weight: Weight, method: int, worker: Worker) -> None:
    staged, blocks, origin = floats_at(worker.scratch), weight.scales.columns, np.int64(0)
    scales = staged + source.staged
    zeros = scales + source.pitch
    lane_scales, lane_zeros = zeros + source.pitch, zeros + (source.pitch + STEP)
    spare = worker.scratch + 4 * (source.staged + 3 * source.pitch + STEP)
    columns, width = weight.columns, weight.block_columns
    for block in range(blocks):
        zeros[block] = 0

    while True:
        top = claim(worker.counter) * STRIP
        if top >= weight.rows:
            return
        bottom = min(top + STRIP, weight.rows)
        for row in range(top, bottom):
            values, outer = _fetch(source, row, top, bottom, staged), outer_scale(weight, row)
            read_blocks(weight, row, origin, blocks, scales, zeros)
            block, edge = 0, width
            for k in range(0, columns, STEP):
                while k >= edge:
                    block, edge = block + 1, edge + width
                if k + STEP <= edge:
                    scale, zero = splat(scales[block]), splat(zeros[block])
                else:
                    for lane in range(STEP):
                        own = min(k + lane, columns - 1) // width
                        lane_scales[lane], lane_zeros[lane] = scales[own], zeros[own]
                    scale, zero = load(lane_scales), load(lane_zeros)
                unscaled = _unscale(load(values + k), scale, outer, method)
                fields = _encode(element, unscaled, scale, zero, weight.zeros.rows)
                codes = weight.codes + row * weight.row_stride + bytes_for(element, k)
                if k + STEP <= columns:
                    _store_fields(element, codes, fields)
                else:  # A whole step would write past the row.
                    _store_fields(element, spare, keep(fields, columns - k))
                    copy_bytes(codes, spare, bytes_for(element, columns - k))
