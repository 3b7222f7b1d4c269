"""A format as the constants that a kernel is compiled for."""

from dataclasses import dataclass
from functools import cache

import ml_dtypes

from shared_kernels.cpu import scales
from shared_kernels.formats import E4M3, WHOLE, Element, Format

# Each of these turns the four bytes in $2 into the pairs of float16 in $0 and $1.
_E4M3_PTX = (
    "{ .reg .b16 low, high; mov.b32 {low, high}, $2;"
    " cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }"
)
# The float16 whose bytes are 0x64 and b is 1024 + b.
_INTEGER_PTX = (
    "{{ .reg .b32 bytes, bias; xor.b32 bytes, $2, {flip:#x}; mov.b32 bias, {bias:#x};"
    " prmt.b32 $0, bytes, 0x64646464, 0x4140; prmt.b32 $1, bytes, 0x64646464, 0x4342;"
    " sub.f16x2 $0, $0, bias; sub.f16x2 $1, $1, bias; }}"
)
_METHODS = {
    scales.SYMMETRIC: "symmetric",
    scales.ZERO_POINT: "zero point",
    scales.POWER_BELOW: "power below",
    scales.POWER_ABOVE: "power above",
    scales.TWO_LEVEL: "two level",
}


@dataclass(frozen=True)
class Number:
    """An element type. An integer has no exponent."""

    bits: int
    exponent: int
    mantissa: int
    bias: int  # of a float's exponent, or of a stored integer
    low: float
    high: float
    ptx: str  # a faster decoder, or empty


@dataclass(frozen=True)
class Codec:
    element: Number
    block_rows: int  # 0 for a side that spans its axis
    block_columns: int
    scale_dtype: str
    zero_point: bool
    outer_scale: bool


@dataclass(frozen=True)
class Rule:
    """How a scale follows from a range. `shared_kernels.cpu.scales` defines the fields."""

    method: str
    high: float
    low: float
    carry: int = 0
    top_exponent: int = 0
    smallest: float = 0.0


@cache
def number(element: Element, ptx: int = 0) -> Number:
    """`ptx` is the compute capability whose assembly may be used, or 0 for none."""
    limits = float(element.low), float(element.high)
    if element.is_integer:
        flip = 0 if element.offset else 0x80  # makes a signed byte an unsigned one with an offset
        assembly = _INTEGER_PTX.format(
            flip=flip * 0x01010101, bias=(0x6400 + flip + element.offset) * 0x10001
        )
        return Number(element.bits, 0, 0, element.offset, *limits, assembly if ptx else "")
    info = ml_dtypes.finfo(getattr(ml_dtypes, element.name, element.name))
    assembly = _E4M3_PTX if element == E4M3 and ptx >= 89 else ""
    return Number(element.bits, int(info.nexp), int(info.nmant), 1 - int(info.minexp), *limits, assembly)


@cache
def codec(format: Format, ptx: int = 0) -> Codec:
    rows, columns = (0 if side == WHOLE else side for side in format.block)
    element = number(format.element, ptx)
    return Codec(element, rows, columns, format.scale_dtype, format.zero_point, format.outer_scale)


@cache
def block_rule(format: Format) -> Rule:
    rule = scales.rule_for(format)
    return Rule(_METHODS[rule.method], float(rule.high), float(rule.low), rule.carry, rule.top_exponent)


def outer_rule(format: Format) -> Rule:
    """The outer scale is that of one block, whose codes span the block scales times the elements."""
    span = float(E4M3.high * format.element.high)
    return Rule("symmetric", span, span, smallest=scales.SMALLEST_OUTER)
