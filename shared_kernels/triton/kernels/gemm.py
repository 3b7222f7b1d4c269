"""y = x @ W^T + bias, for float or quantized x.

A step along K lies within one block of each side. So the dot sees exact codes, and the scales
multiply its result in float32. One program sums all of K in order: every run gives the same bits.
"""

import triton
import triton.language as tl

from shared_kernels.triton.kernels.plain import at, load_codes, load_floats, load_outer, load_scales
from shared_kernels.triton.operands import Quantized, Strided


@triton.jit
def gemm(
    x: Strided | Quantized,
    tokens: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    y: tl.tensor,
    weight: Quantized,
    X_CODEC: tl.constexpr,
    CODEC: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
    SCALED_IS_EXACT: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    down = tl.cdiv(tokens, TOKENS)
    rows = tl.program_id(0) % down * TOKENS + tl.arange(0, TOKENS)
    outputs = tl.program_id(0) // down * OUTPUTS + tl.arange(0, OUTPUTS)
    total = product(x, tokens, rows, weight, outputs, X_CODEC, CODEC, SCALE_FIRST, SCALED_IS_EXACT, STEP)
    exists = outputs < weight.rows
    total += tl.load(bias + outputs, exists & (has_bias != 0), other=0.0).to(tl.float32)[None, :]
    addresses = y + rows[:, None].to(tl.int64) * weight.rows + outputs[None, :]
    tl.store(addresses, total, (rows[:, None] < tokens) & exists[None, :])


@triton.jit
def product(
    x: Strided | Quantized,
    tokens: tl.tensor,
    rows: tl.tensor,
    weight: Quantized,
    outputs: tl.tensor,
    X_CODEC: tl.constexpr,
    CODEC: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
    SCALED_IS_EXACT: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Some rows of x times some of the weight, in float32. Those past an edge give anything.

    X_CODEC is None for float x. SCALE_FIRST serves blocks that no step fits. Its dot is in float32,
    unless SCALED_IS_EXACT in 16 bits.
    """
    total = tl.zeros((rows.shape[0], outputs.shape[0]), tl.float32)
    for step in range(tl.cdiv(weight.columns, STEP)):
        start = step * STEP
        columns = start + tl.arange(0, STEP)[None, :]
        if X_CODEC is None:
            mask = (rows[:, None] < tokens) & (columns < weight.columns)
            inputs = tl.load(at(x, rows[:, None], columns, True), mask, other=0.0)
        else:
            inputs = load_codes(x, rows[:, None], start, start, STEP, X_CODEC)

        if SCALE_FIRST:
            values = load_codes(weight, outputs[:, None], start, columns, STEP, CODEC).to(tl.float32)
            values *= load_scales(weight, outputs[:, None], columns, CODEC)
            values = tl.where(columns < weight.columns, values, 0.0)
            if not SCALED_IS_EXACT:
                inputs = inputs.to(tl.float32)
            total = tl.dot(inputs, tl.trans(values.to(inputs.dtype)), total, input_precision="ieee")
        elif CODEC.element.bits > 8:
            values = load_floats(weight, outputs[:, None], columns, CODEC).to(inputs.dtype)
            total = tl.dot(inputs, tl.trans(values), total, input_precision="ieee")
        else:
            codes = load_codes(weight, outputs[:, None], start, start, STEP, CODEC).to(inputs.dtype)
            partial = tl.dot(inputs, tl.trans(codes), input_precision="ieee")
            if X_CODEC is not None:
                partial *= load_scales(x, rows, start, X_CODEC)[:, None]
            total += partial * load_scales(weight, outputs, start, CODEC)[None, :]

    if CODEC.outer_scale:
        total *= load_outer(weight, outputs)[None, :]
    return total
