"""A format as the constants that a kernel is compiled for."""

from dataclasses import dataclass
from functools import cache

from shared_kernels.cpu import scales
from shared_kernels.formats import E4M3, WHOLE, Element, Format, float_layout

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
    low: float
    high: float
    exponent: int = 0
    mantissa: int = 0
    bias: int = 0  # of a float's exponent, or of a stored integer
    middle: int = 0  # the field that `decode` takes for zero
    unit: float = 1.0  # what `decode` gives for one
    has_nan: bool = False  # in the place of its largest magnitude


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

    @property
    def signed(self) -> bool:
        """Whether it matters on which side of zero the largest magnitude lies."""
        return self.method == "zero point" or (self.method == "symmetric" and self.low != self.high)


def number(element: Element) -> Number:
    common = element.bits, float(element.low), float(element.high)
    if element.is_integer:
        return Number(*common, bias=element.offset, middle=1 << element.bits - 1, unit=2.0**-9)
    layout = float_layout(element.name)
    return Number(*common, layout.exponent, layout.mantissa, layout.bias, has_nan=element == E4M3)


@cache
def codec(format: Format) -> Codec:
    rows, columns = (0 if side == WHOLE else side for side in format.block)
    element = number(format.element)
    return Codec(element, rows, columns, format.scale_dtype, format.zero_point, format.outer_scale)


@cache
def block_rule(format: Format) -> Rule:
    rule = scales.rule_for(format)
    return Rule(_METHODS[rule.method], float(rule.high), float(rule.low), rule.carry, rule.top_exponent)


def outer_rule(format: Format) -> Rule:
    """The outer scale is that of one block, whose codes span the block scales times the elements."""
    span = float(E4M3.high * format.element.high)
    return Rule("symmetric", span, span, smallest=scales.SMALLEST_OUTER)
