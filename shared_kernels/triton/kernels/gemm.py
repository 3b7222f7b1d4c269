"""The dense and the mapped product, for floats that may have scales, or for 8-bit codes.

Weights are the left operand, which the tensor cores take from registers, so a tile is `[outputs, tokens]`.
`gemm.Plan` says how they multiply. Sums have one order: every run gives the same bits.
"""

import triton
import triton.language as tl

from shared_kernels.mapping import Tiles
from shared_kernels.triton.kernels.numbers import bits_of, clamp
from shared_kernels.triton.kernels.packed import load_row_factors, load_step_scales, load_weights
from shared_kernels.triton.kernels.plain import load_numbers, load_scales
from shared_kernels.triton.operands import Mapping, Quantized, Strided


@triton.jit
def gemm(
    x: Quantized,
    weight: Quantized,
    bias: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    splits: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """y = x @ W^T + bias. With several `splits` of K, float32 `[tokens, splits, n]` partials add up to it."""
    down, across = tl.cdiv(x.rows, PLAN.tokens), tl.cdiv(weight.rows, PLAN.outputs)
    split = tl.program_id(0) // (down * across)
    tile, strip = _place(tl.program_id(0) % (down * across), down, across)
    rows = tile * PLAN.tokens + tl.arange(0, PLAN.tokens)
    outputs = strip * PLAN.outputs + tl.arange(0, PLAN.outputs)[:, None]
    spans = tl.cdiv(weight.columns, PLAN.span)
    total = _product(x, rows, weight, outputs, split * spans // splits, (split + 1) * spans // splits, PLAN)

    exists = outputs < weight.rows
    total += tl.load(bias.to(y.dtype) + outputs, exists & (bias != 0) & (split == 0), other=0.0)
    places, mask = (rows.to(tl.int64) * splits + split) * weight.rows + outputs, exists & (rows < x.rows)
    if splits == 1:
        tl.store(y + places, total, mask)
    else:
        tl.store(partials + places, total, mask)


@triton.jit
def mapped_gemm(
    x: Quantized,
    first: Quantized,
    tiles: Tiles,
    mapping: Mapping,
    limit: tl.tensor,
    y: tl.tensor,
    n: tl.tensor,
    PLAN: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """A program gathers one tile's rows, multiplies by its expert, and scatters. y has `n` columns."""
    WIDTH: tl.constexpr = PLAN.outputs if GATE is None else PLAN.outputs // 2
    tile, strip = _place(tl.program_id(0), tiles.capacity, tl.cdiv(n, WIDTH))
    if tile < tl.load(tiles.experts):
        expert = tl.load(tiles.experts + 1 + tile).to(tl.int64)
        slots = tl.load(tiles.slots + tile * PLAN.tokens + tl.arange(0, PLAN.tokens))
        rows = slots
        if mapping.fanout != 1:  # A thread would divide once for each token whose scale it needs.
            rows = slots // mapping.fanout
        rows = tl.where(slots < 0, x.rows, rows)
        lanes = tl.arange(0, PLAN.outputs)[:, None]
        if GATE is not None:  # Eight gates, then their ups: the tensor cores leave both in one thread.
            lanes = lanes // 16 * 8 + lanes % 8 + lanes // 8 % 2 * n
        outputs = strip * WIDTH + lanes
        weight = _moved_matrix(first, expert * mapping.weight_distance)
        total = _product(x, rows, weight, outputs, 0, tl.cdiv(weight.columns, PLAN.span), PLAN)

        factors = mapping.factors.to(tl.pointer_type(tl.float32))
        total *= tl.load(factors + slots, (slots >= 0) & (mapping.factors != 0), other=1.0)
        bias = mapping.bias + expert * mapping.bias_distance
        total += tl.load(bias.to(y.dtype) + outputs, (outputs < weight.rows) & (bias != 0), other=0.0)
        if GATE is not None:
            pairs = tl.permute(tl.reshape(total, (WIDTH // 8, 2, 8, slots.shape[0])), (0, 2, 3, 1))
            gates, ups = tl.split(tl.reshape(pairs, (WIDTH, slots.shape[0], 2)))
            total = _join(tl.where(gates > limit, limit, gates), clamp(ups, -limit, limit), GATE)
        columns = strip * WIDTH + tl.arange(0, WIDTH)[:, None]
        tl.store(y + slots.to(tl.int64) * n + columns, total, (slots >= 0) & (columns < n))


@triton.jit
def _place(index: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile of tokens and a strip of outputs. Programs that run together share both, in the cache."""
    top, rest = index // (8 * across) * 8, index % (8 * across)
    height = tl.minimum(down - top, 8)
    return top + rest % height, rest // height


@triton.jit
def _product(
    x: Quantized,
    rows: tl.tensor,
    weight: Quantized,
    outputs: tl.tensor,
    first_span: tl.tensor,
    last_span: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Some rows of the weight times some of x, in float32. Those past an edge give anything."""
    X: tl.constexpr = PLAN.x
    if X.element.bits == 8:
        total = _product_of_codes(x, rows, weight, outputs, first_span, last_span, PLAN)
    else:
        total = _product_of_floats(x, rows, weight, outputs, first_span, last_span, PLAN)
    if PLAN.x_scaled and X.block_columns == 0:
        total *= load_scales(x, rows, 0, X)
    return total


@triton.jit
def _product_of_codes(
    x: Quantized,
    rows: tl.tensor,
    weight: Quantized,
    outputs: tl.tensor,
    first_span: tl.tensor,
    last_span: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """FP8 tensor cores add with few bits, so each span has a fresh sum.

    Scaling that sum costs nothing, and keeps Triton from folding the addition into the dot.
    """
    X: tl.constexpr = PLAN.x
    W: tl.constexpr = PLAN.weight
    FRESH_SUMS: tl.constexpr = X.element.exponent != 0 or X.block_columns != 0
    scales = load_scales(weight, outputs, 0, W)
    total = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32 if FRESH_SUMS else tl.int32)
    for span in tl.range(first_span, last_span, num_stages=PLAN.stages):
        columns = span * PLAN.span + tl.arange(0, PLAN.span)
        weights = load_numbers(weight, outputs, columns, W)
        inputs = tl.trans(load_numbers(x, rows[:, None], columns, X))
        if X.block_columns != 0:
            total += tl.dot(weights, inputs) * (scales * _token_scales(x, rows, span * PLAN.span, PLAN))
        elif FRESH_SUMS:
            total += tl.dot(weights, inputs) * scales
        else:
            total = tl.dot(weights, inputs, total, out_dtype=tl.int32)
    return total if FRESH_SUMS else total * scales


@triton.jit
def _product_of_floats(
    x: Quantized,
    rows: tl.tensor,
    weight: Quantized,
    outputs: tl.tensor,
    first_span: tl.tensor,
    last_span: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    X: tl.constexpr = PLAN.x
    W: tl.constexpr = PLAN.weight
    DOT: tl.constexpr = tl.dtype(PLAN.dot)
    W_BY_STEP: tl.constexpr = W.block_columns != 0 and not PLAN.scale_first
    total = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    for span in tl.range(first_span, last_span, num_stages=PLAN.stages):
        start = span * PLAN.span
        if W.element.bits > 8:
            weights = load_numbers(weight, outputs, start + tl.arange(0, PLAN.span), W).to(DOT)
        else:
            weights = load_weights(weight, outputs, start, W, tl.dtype(PLAN.work), PLAN.run, PLAN.scale_first)
            weights = _narrowed(weights, DOT, not PLAN.rounds)
        for step in tl.static_range(PLAN.span // PLAN.step):
            column = start + step * PLAN.step
            inputs = load_numbers(x, rows[:, None], column + tl.arange(0, PLAN.step), X).to(DOT)
            part, inputs = _part(weights, step, PLAN.step), tl.trans(inputs)
            if W_BY_STEP or X.block_columns != 0:
                scales = load_step_scales(weight, outputs, column, W) if W_BY_STEP else 1.0
                if X.block_columns != 0:
                    scales *= _token_scales(x, rows, column, PLAN)
                total += tl.dot(part, inputs, input_precision="ieee") * scales
            else:
                total = tl.dot(part, inputs, total, input_precision="ieee")
                if PLAN.wgmma_from_registers:
                    total = _awaited(total)

    if not PLAN.scale_first:
        total *= 1.0 / W.element.unit
    if W.block_columns == 0:
        total *= load_scales(weight, outputs, 0, W)
    return total * load_row_factors(weight, outputs, W)


@triton.jit
def _awaited(sums: tl.tensor) -> tl.tensor:
    """Triton would let a wgmma run on into the next span, where ptxas reuses the registers that it reads."""
    return tl.inline_asm_elementwise("", "=f,0", [sums], tl.float32, is_pure=False, pack=1)


@triton.jit
def _token_scales(x: Quantized, rows: tl.tensor, column: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Triton has every thread fetch all the scales that it uses, unless a tile has one for each thread."""
    X: tl.constexpr = PLAN.x
    COPIES: tl.constexpr = max(PLAN.threads // PLAN.tokens, 1)
    HEIGHT: tl.constexpr = PLAN.outputs
    scales = load_scales(x, rows + tl.zeros((COPIES, 1, 1), tl.int32), column, X)
    scales = tl.broadcast_to(scales, (COPIES, HEIGHT // COPIES, rows.shape[0]))
    return tl.reshape(scales, (HEIGHT, rows.shape[0]))


@triton.jit
def _narrowed(values: tl.tensor, DTYPE: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """AMD takes several instructions to round to bfloat16, and none to drop bits that are zero."""
    if EXACT and values.dtype != DTYPE:
        values = (bits_of(values) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def _part(tile: tl.tensor, INDEX: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The columns from INDEX * WIDTH of a tile that has up to four such parts."""
    for _ in tl.static_range(2):
        if tile.shape[1] > WIDTH:
            halves = tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1))
            tile = tl.split(halves)[INDEX * WIDTH // halves.shape[1] % 2]
    return tile


@triton.jit
def _moved_matrix(matrix: Quantized, distance: tl.tensor) -> Quantized:
    scales, zeros = matrix.scales, matrix.zeros
    return Quantized(
        matrix.codes + distance,
        matrix.code_stride,
        Strided(_moved(scales.pointer, distance), scales.row_stride, scales.column_stride),
        Strided(zeros.pointer + distance, zeros.row_stride, zeros.column_stride),
        _moved(matrix.outer, distance),
        matrix.outer_stride,
        matrix.rows,
        matrix.columns,
    )


@triton.jit
def _moved(pointer: tl.tensor, distance: tl.tensor) -> tl.tensor:
    return (pointer.to(tl.pointer_type(tl.uint8)) + distance).to(pointer.dtype)


@triton.jit
def _join(gates: tl.tensor, ups: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    logits = GATE.slope * (gates + GATE.cubic * gates * gates * gates if GATE.cubic != 0 else gates)
    active = gates * 0.5 * (1 + tl.erf(logits)) if GATE.erf else gates / (1 + tl.exp(-logits))
    return active * (ups + GATE.up_offset)
