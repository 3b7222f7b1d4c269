"""The mapped product: a program gathers one tile's rows, multiplies by its expert, and scatters."""

import triton
import triton.language as tl

from shared_kernels.triton.kernels.gemm import product
from shared_kernels.triton.kernels.numbers import clamp
from shared_kernels.triton.operands import Distances, Mapping, Quantized, Strided


@triton.jit
def mapped_gemm(
    x: Strided | Quantized,
    tokens: tl.tensor,
    mapping: Mapping,
    limit: tl.tensor,
    y: tl.tensor,
    first: Quantized,
    distances: Distances,
    X_CODEC: tl.constexpr,
    CODEC: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
    SCALED_IS_EXACT: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """With a GATE, the weight's two halves are read in turns, so that each pair meets in one program."""
    tile, strip = tl.program_id(0) % mapping.capacity, tl.program_id(0) // mapping.capacity
    if tile < tl.load(mapping.experts):
        expert = tl.load(mapping.experts + 1 + tile).to(tl.int64)
        slots = tl.load(mapping.slots + tile * TOKENS + tl.arange(0, TOKENS))
        rows = tl.where(slots < 0, tokens, slots // mapping.fanout)
        outputs, n = strip * OUTPUTS + tl.arange(0, OUTPUTS), first.rows
        if GATE is not None:
            outputs = tl.where(outputs < n, outputs // 2 + outputs % 2 * (n // 2), n)
        weight = _expert(first, distances, expert)
        total = product(x, tokens, rows, weight, outputs, X_CODEC, CODEC, SCALE_FIRST, SCALED_IS_EXACT, STEP)

        factors = mapping.factors.to(tl.pointer_type(tl.float32))
        total *= tl.load(factors + slots, (slots >= 0) & (mapping.factors != 0), other=1.0)[:, None]
        bias = mapping.bias + expert * mapping.bias_distance
        offsets = tl.load(bias.to(y.dtype) + outputs, (outputs < n) & (bias != 0), other=0.0)
        total += offsets.to(tl.float32)[None, :]
        if GATE is not None:
            gates, ups = tl.split(tl.reshape(total, (TOKENS, OUTPUTS // 2, 2)))
            total = _join(tl.where(gates > limit, limit, gates), clamp(ups, -limit, limit), GATE)
            outputs, n = strip * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2), n // 2
        addresses = y + slots[:, None].to(tl.int64) * n + outputs[None, :]
        tl.store(addresses, total, (slots[:, None] >= 0) & (outputs[None, :] < n))


@triton.jit
def _expert(first: Quantized, distances: Distances, expert: tl.tensor) -> Quantized:
    return Quantized(
        first.codes + expert * distances.codes,
        first.code_stride,
        _moved(first.scales, expert * distances.scales),
        _moved(first.zeros, expert * distances.zeros),
        first.outer + expert * distances.outer,
        first.outer_stride,
        first.rows,
        first.columns,
    )


@triton.jit
def _moved(matrix: Strided, items: tl.tensor) -> Strided:
    return Strided(matrix.pointer + items, matrix.row_stride, matrix.column_stride)


@triton.jit
def _join(gates: tl.tensor, ups: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    logits = GATE.slope * (gates + GATE.cubic * gates * gates * gates if GATE.cubic != 0 else gates)
    active = gates * 0.5 * (1 + tl.erf(logits)) if GATE.erf else tl.div_rn(gates, 1 + tl.exp(-logits))
    return active * (ups + GATE.up_offset)
