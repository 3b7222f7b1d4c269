"""`y = x @ W.T + bias` on a quantized W.

Both kernels take dot products along K, the axis on which codes are packed, so W is never transposed.
Each output is summed by one thread in an order that the shapes alone decide.
"""

import numpy as np

from shared_kernels.cpu.codecs import STEP
from shared_kernels.cpu.jit import FEATURES, Kernel, helper, traced
from shared_kernels.cpu.memory import (
    ABSENT,
    Matrix,
    check_writable,
    float_matrix,
    floats_at,
    load,
    prefetch,
    read_row,
    splat,
    store,
    write_row,
)
from shared_kernels.cpu.simd import F32, Pointer, Value, accumulate, constant, fold, join, math
from shared_kernels.cpu.threads import Worker, claim, run, threads_for
from shared_kernels.cpu.weight import (
    Weight,
    bytes_for,
    decode_row,
    decode_step,
    describe,
    outer_scale,
    read_blocks,
    stored_zero,
)
from shared_kernels.formats import Element, Format, QuantTensors, ceil_div, round_up

# A tile's 12 sums, 3 tokens and 1 weight fill AVX2's 16 registers, or Arm's 32 of half the width.
TILE_ROWS, TILE_TOKENS = 4, 3
LANES = 16 if "avx512f" in FEATURES else 8

DEPTH = 1024  # Columns at a time: a tile's decoded rows stay in L1,
TASK_TOKENS = 66  # and a task's tokens in L2.
TASK_ROWS = 256
PITCH = DEPTH + STEP
_GEMM_SCRATCH = (TILE_ROWS + TASK_TOKENS + 2) * PITCH + (TASK_TOKENS + 2) * TASK_ROWS

GEMV_ROWS = 64  # of a task


def gemm(
    format: Format,
    tensors: QuantTensors[np.ndarray],
    x: np.ndarray,
    bias: np.ndarray | None,
    y: np.ndarray,
    invariant: bool = False,
) -> None:
    """Fill `y`, `[M, N]`, from `x`, `[M, K]`. Scaling and accumulation are in float32.

    With `invariant`, a lone token is summed in the order that it would be among others.
    """
    source, target = float_matrix("x", x), float_matrix("y", y)
    check_writable(y)
    (m, k), n = x.shape, target.columns
    if target.rows != m or (bias is not None and bias.shape != (n,)):
        given = f"{y.shape} and {None if bias is None else bias.shape}"
        raise ValueError(f"expected y of shape ({m}, N) and a bias of shape (N,), got {given}")
    weight = describe(format, tensors, n, k)
    arguments = weight, source, ABSENT if bias is None else float_matrix("bias", bias[None]), target
    if not y.size:
        return
    threads = threads_for(n * k * (m + 3) // 4)
    if m == 1 and k and weight.block_columns % STEP == 0 and not invariant:
        run(_gemv, format.element, *arguments, threads=threads, scratch=2 * k + 5 * GEMV_ROWS + 8 * STEP)
        return
    tokens = round_up(ceil_div(m, ceil_div(m, TASK_TOKENS)), TILE_TOKENS)
    # Tall tasks convert x less often, but each thread needs several if all are to finish together.
    strips = ceil_div(4 * threads, ceil_div(m, tokens)) if threads > 1 else 1
    rows = min(round_up(ceil_div(n, strips), STEP), TASK_ROWS)
    run(_gemm, format.element, *arguments, rows, tokens, threads=threads, scratch=_GEMM_SCRATCH)


@helper
def _read_epilogue(
    weight: Weight, bias: Matrix, top: int, rows: int, outers: Pointer, biases: Pointer
) -> None:
    for row in range(rows):
        outers[row] = outer_scale(weight, top + row)
        biases[row] = 0
    if bias.address:
        read_row(bias, np.int64(0), top, rows, biases)


@traced
def _multiply_add(a: Value, b: Value, total: Value) -> Value:
    return math("fmuladd", a, b, total)


@traced
def _total(sums: Value) -> Value:
    return fold(sums, Value.__add__).lane(0)


@Kernel
def _gemv(element: Element, weight: Weight, x: Matrix, bias: Matrix, y: Matrix, worker: Worker) -> None:
    """One token. Weights go from the decoder to the sums in registers, two rows at a time."""
    columns, blocks, origin = weight.columns, weight.scales.columns, np.int64(0)
    whole_steps, step_bytes = columns & -STEP, bytes_for(element, STEP)
    spare = worker.scratch
    tail = floats_at(spare) + 3 * STEP
    sums = tail + STEP
    outers, biases, token = sums + GEMV_ROWS, sums + 2 * GEMV_ROWS, sums + 3 * GEMV_ROWS
    scales_a = token + (whole_steps + STEP)
    scales_b, zeros_a, zeros_b = scales_a + blocks, scales_a + 2 * blocks, scales_a + 3 * blocks
    store(token + whole_steps, splat(0))
    read_row(x, origin, origin, columns, token)
    for block in range(blocks):
        zeros_a[block] = zeros_b[block] = stored_zero(element, np.float32(0))

    while True:
        top = claim(worker.counter) * GEMV_ROWS
        if top >= weight.rows:
            return
        rows = min(GEMV_ROWS, weight.rows - top)
        half = (rows + 1) // 2
        for a in range(half):
            b = min(a + half, rows - 1)  # Distant rows make two long streams, which prefetch well.
            read_blocks(weight, top + a, origin, blocks, scales_a, zeros_a)
            read_blocks(weight, top + b, origin, blocks, scales_b, zeros_b)
            for block in range(0, 2 * blocks if weight.zeros.address else 0, STEP):  # both rows
                store(zeros_a + block, stored_zero(element, load(zeros_a + block)))
            codes = weight.codes + (top + a) * weight.row_stride
            gap = (b - a) * weight.row_stride
            sum_a = sum_b = splat(0)
            block, edge = 0, weight.block_columns
            for k in range(0, whole_steps, STEP):
                if k == edge:
                    block, edge = block + 1, edge + weight.block_columns
                weights_a = decode_step(element, codes, scales_a[block], zeros_a[block])
                weights_b = decode_step(element, codes + gap, scales_b[block], zeros_b[block])
                inputs = load(token + k)
                sum_a, sum_b = (
                    _multiply_add(weights_a, inputs, sum_a),
                    _multiply_add(weights_b, inputs, sum_b),
                )
                codes += step_bytes
            sums[a], sums[b] = _total(sum_a), _total(sum_b)

        if whole_steps < columns:
            for row in range(rows):
                decode_row(element, weight, top + row, whole_steps, columns, tail, spare)
                sums[row] += _total(load(tail) * load(token + whole_steps))
        _read_epilogue(weight, bias, top, rows, outers, biases)
        for row in range(0, rows, STEP):
            store(sums + row, load(sums + row) * load(outers + row) + load(biases + row))
        write_row(y, origin, top, rows, sums)


@traced
def _multiply_tile(weights: Pointer, inputs: Pointer, depth: Value, sums: Pointer) -> None:
    """Add the dot products of a tile's rows with its tokens to `sums`."""

    def update(k: Value, products: list[Value]) -> list[Value]:
        tokens = [(inputs + k + token * PITCH).load(LANES) for token in range(TILE_TOKENS)]
        rows = ((weights + k + row * PITCH).load(LANES) for row in range(TILE_ROWS))
        pairs = ((row, token) for row in rows for token in tokens)
        return [_multiply_add(*pair, product) for pair, product in zip(pairs, products, strict=True)]

    products = accumulate(depth, LANES, [constant(F32, [0] * LANES)] * TILE_ROWS * TILE_TOKENS, update)
    for token in range(TILE_TOKENS):
        own = sums + token * TASK_ROWS
        own.store(own.load(TILE_ROWS) + fold(join(*products[token::TILE_TOKENS]), Value.__add__, TILE_ROWS))


@Kernel
def _gemm(
    element: Element,
    weight: Weight,
    x: Matrix,
    bias: Matrix,
    y: Matrix,
    task_rows: int,
    task_tokens: int,
    worker: Worker,
) -> None:
    """Any number of tokens. A few rows are decoded into the cache, then meet every token of the task.

    Tiles at the edges also multiply stale scratch, into sums that are never written out.
    """
    spare = worker.scratch
    weights = floats_at(spare) + 2 * PITCH
    inputs = weights + TILE_ROWS * PITCH
    outers = inputs + TASK_TOKENS * PITCH
    biases, sums = outers + TASK_ROWS, outers + 2 * TASK_ROWS
    strips = (weight.rows + task_rows - 1) // task_rows

    while True:
        task = claim(worker.counter)
        top, first = task % strips * task_rows, task // strips * task_tokens
        if first >= x.rows:
            return
        rows, tokens = min(task_rows, weight.rows - top), min(task_tokens, x.rows - first)
        for token in range(task_tokens):
            for row in range(0, rows, STEP):
                store(sums + (token * TASK_ROWS + row), splat(0))

        for start in range(0, weight.columns, DEPTH):
            depth = min(DEPTH, weight.columns - start)
            for token in range(tokens):
                read_row(x, first + token, start, depth, inputs + token * PITCH)
                store(inputs + (token * PITCH + depth), splat(0))
            for tile in range(0, rows, TILE_ROWS):
                for row in range(tile, min(tile + TILE_ROWS, rows)):
                    ahead = weight.codes + (top + row + TILE_ROWS) * weight.row_stride
                    for byte in range(bytes_for(element, start), bytes_for(element, start + depth), 64):
                        prefetch(ahead + byte)
                    out = weights + (row - tile) * PITCH
                    decode_row(element, weight, top + row, start, start + depth, out, spare)
                for token in range(0, tokens, TILE_TOKENS):
                    _multiply_tile(weights, inputs + token * PITCH, depth, sums + token * TASK_ROWS + tile)

        _read_epilogue(weight, bias, top, rows, outers, biases)
        for token in range(tokens):
            own = sums + token * TASK_ROWS
            for row in range(0, rows, STEP):
                store(own + row, load(own + row) * load(outers + row) + load(biases + row))
            write_row(y, first + token, top, rows, own)
