"""How a block's scale and zero point follow from its range.

Every back end must give the same bytes, so each operation here is one IEEE float32 operation.
A range is two magnitudes: `above` is `max(w, 0, eps)` and `below` is `-min(w, 0)`.
"""

from functools import cache
from math import floor, log2
from typing import NamedTuple

from shared_kernels.cpu import codecs
from shared_kernels.cpu.codecs import INFINITY_BITS, STEP
from shared_kernels.cpu.jit import helper, traced
from shared_kernels.cpu.memory import load, store
from shared_kernels.cpu.simd import F32, I32, Pointer, Value, clamp, is_nan, math, maximum, switch, where
from shared_kernels.formats import E4M3, E8M0, FLOAT_DTYPES, Format, float_layout

SYMMETRIC, ZERO_POINT, POWER_BELOW, POWER_ABOVE, TWO_LEVEL = range(5)

_NAN = float("nan")
_SMALLEST_E4M3_SCALE = float_layout(E4M3.name).smallest_normal
# The reciprocal of this outer scale, divided by the smallest block scale, is still finite.
SMALLEST_OUTER = 2.0**-120


class Rule(NamedTuple):
    method: int
    high: float  # what `above` maps to, or with a zero point the number of intervals
    low: float  # the magnitude that `below` maps to
    precision: int = FLOAT_DTYPES.index("float32")
    carry: int = 0  # added to a magnitude's bits before its exponent is taken
    top_exponent: int = 0  # of the element's largest value


@cache
def rule_for(format: Format) -> Rule:
    element, dtype = format.element, format.scale_dtype
    if format.zero_point and not (element.is_integer and dtype in FLOAT_DTYPES):
        raise ValueError(f"expected integers and float scales with a zero point, got {format}")
    if format.outer_scale and dtype != E4M3.name:
        raise ValueError(f"expected E4M3 scales with an outer scale, got {format}")
    if dtype == E8M0 and element.is_integer:
        raise ValueError(f"expected a float element with E8M0 scales, got {format}")

    if format.zero_point:
        return Rule(ZERO_POINT, 2**element.bits - 1, 2 ** (element.bits - 1), FLOAT_DTYPES.index(dtype))
    if dtype in FLOAT_DTYPES:
        return Rule(SYMMETRIC, element.high, -element.low, FLOAT_DTYPES.index(dtype))
    if dtype == E4M3.name:
        return Rule(TWO_LEVEL, element.high, -element.low)
    if format.scale_rounding == "up":
        return Rule(POWER_ABOVE, element.high, -element.low)
    carry = 1 << 22 - float_layout(element.name).mantissa if format.scale_rounding == "even" else 0
    return Rule(POWER_BELOW, element.high, -element.low, carry=carry, top_exponent=floor(log2(element.high)))


@traced
def larger(a: Value, b: Value) -> Value:
    """The maximum by bits, in which a positive NaN beats everything and -0 loses to +0."""
    return maximum(a.view(I32), a.like(b).view(I32)).view(F32)


def quotient(value: Value, scale: Value) -> Value:
    return where(scale.equals(0), 0, value / scale)


@traced
def _round_scale(scale: Value, precision: Value) -> Value:
    """To nearest, but upward among subnormals, whose coarse steps would clip the block."""

    def emit(index: int) -> Value:
        if FLOAT_DTYPES[index] == "float32":
            return scale
        encode, decode, smallest_normal = {
            "bfloat16": (codecs.to_bfloat16, codecs.from_bfloat16, 2.0**-126),
            "float16": (codecs.to_float16, codecs.from_float16, 2.0**-14),
        }[FLOAT_DTYPES[index]]
        bits = encode(scale)
        nearest = decode(bits)
        return where((nearest < smallest_normal) & (nearest < scale), decode(bits + 1), nearest)

    return switch(precision, range(len(FLOAT_DTYPES)), emit)


@traced
def _power_below(largest: Value, carry: Value, top_exponent: Value) -> Value:
    exponent = (largest.view(I32) + carry >> 23) - top_exponent
    return codecs.from_e8m0(maximum(exponent, 0))


@traced
def _power_above(ratio: Value) -> Value:
    bits = ratio.view(I32)
    return codecs.from_e8m0(where(bits > 1 << 22, bits + (2**23 - 1) >> 23, bits.like(0)))


@traced
def _within_e4m3(scale: Value) -> Value:
    return clamp(scale, _SMALLEST_E4M3_SCALE, E4M3.high)


@traced
def _flag_non_finite(scale: Value, largest: Value) -> Value:
    return where(largest.view(I32) < INFINITY_BITS, scale, scale.like(_NAN))


@traced
def _zero_point(below: Value, scale: Value, half: Value) -> Value:
    zero = math("rint", quotient(below, scale)) - half
    return where(is_nan(scale), 0, where(zero < half, zero, zero.like(half) - 1))


@helper
def choose(rule: Rule, outer: float, count: int, aboves: Pointer, belows: Pointer) -> None:
    """Replace `count` ranges by their scales and zero points."""
    for i in range(0, count, STEP):
        above, below = load(aboves + i), load(belows + i)
        largest = larger(above, below)
        if rule.method == SYMMETRIC:
            scale = _round_scale(larger(above / rule.high, below / rule.low), rule.precision)
        elif rule.method == ZERO_POINT:
            scale = _round_scale(above / rule.high + below / rule.high, rule.precision)
        elif rule.method == POWER_BELOW:
            scale = _power_below(largest, rule.carry, rule.top_exponent)
        elif rule.method == POWER_ABOVE:
            scale = _power_above(largest / rule.high)
        else:
            scale = _within_e4m3(largest / rule.high / outer)
        scale = _flag_non_finite(scale, largest)
        store(aboves + i, scale)
        if rule.method == ZERO_POINT:
            store(belows + i, _zero_point(below, scale, rule.low))
