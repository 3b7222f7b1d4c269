"""Number formats as data, and the plain layout that a quantized matrix has outside a kernel.

Every value is `(decode(code) - zero) * block_scale * outer_scale`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import inf
from typing import Generic, Literal, NamedTuple, TypeVar

import ml_dtypes

T = TypeVar("T")
U = TypeVar("U")

WHOLE = -1  # A block side that spans its axis.
FLOAT_DTYPES = ("bfloat16", "float16", "float32")

# How a power-of-two scale is chosen: as the OCP spec does, so that nothing clips, or by
# rounding the block's largest value to the element's precision first.
ScaleRounding = Literal["floor", "up", "even"]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


@dataclass(frozen=True)
class Element:
    """The type of one code. A row of codes is a little-endian stream of `bits`-wide fields."""

    name: str  # as NumPy or ml_dtypes spells it
    bits: int
    storage: str  # dtype of the tensor that holds the codes
    low: float  # symmetric quantizing maps a block into [low, high]
    high: float
    offset: int = 0  # added to an integer code before it is stored

    @property
    def is_integer(self) -> bool:
        return self.name.startswith("int")


INT8 = Element("int8", 8, "int8", -127, 127)
INT4 = Element("int4", 4, "uint8", -8, 7, offset=8)
E4M3 = Element("float8_e4m3fn", 8, "float8_e4m3fn", -448, 448)
E3M2 = Element("float6_e3m2fn", 6, "uint8", -28, 28)
E2M3 = Element("float6_e2m3fn", 6, "uint8", -7.5, 7.5)
E2M1 = Element("float4_e2m1fn", 4, "uint8", -6, 6)

E8M0 = "float8_e8m0fnu"

# Unquantized weights as elements, for the row mappings: their bytes are the codes.
WIDE_ELEMENTS = {
    name: Element(name, 32 if name == "float32" else 16, "uint8", -inf, inf) for name in FLOAT_DTYPES
}


class FloatLayout(NamedTuple):
    exponent: int  # bits
    mantissa: int

    @property
    def bias(self) -> int:
        return 2 ** (self.exponent - 1) - 1

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)


@cache
def float_layout(name: str) -> FloatLayout:
    info = ml_dtypes.finfo(getattr(ml_dtypes, name, name))
    return FloatLayout(info.nexp, info.nmant)


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class QuantTensors(NamedTuple, Generic[T]):
    """The tensors of one quantized `[N, K]` matrix, or something said about each of them."""

    codes: T
    scales: T | None = None
    zeros: T | None = None
    outer: T | None = None

    def map(self, function: Callable[[T], U]) -> "QuantTensors[U]":
        return QuantTensors._make(None if tensor is None else function(tensor) for tensor in self)

    def present(self) -> list[T]:
        return [tensor for tensor in self if tensor is not None]


@dataclass(frozen=True)
class Format:
    """How a matrix is quantized. Blocks at the far edges may be ragged."""

    element: Element
    block: tuple[int, int]  # rows and columns that share a scale
    scale_dtype: str  # one of FLOAT_DTYPES, E8M0 or E4M3.name
    zero_point: bool = False
    outer_scale: bool = False
    scale_rounding: ScaleRounding = "floor"  # matters only to quantizing with E8M0 scales
    outer_by_row: bool = False  # for fused parts and experts; quantizing must be given these scales

    def block_shape(self, n: int, k: int) -> tuple[int, int]:
        rows, columns = self.block
        return max(n, 1) if rows == WHOLE else rows, max(k, 1) if columns == WHOLE else columns

    def tensor_specs(self, n: int, k: int) -> QuantTensors[TensorSpec]:
        """The plain layout, which no device or framework changes."""
        rows, columns = self.block
        blocks = (1 if rows == WHOLE else ceil_div(n, rows), 1 if columns == WHOLE else ceil_div(k, columns))
        return QuantTensors(
            codes=TensorSpec((n, ceil_div(k * self.element.bits, 8)), self.element.storage),
            # Paddle has no E8M0 dtype.
            scales=TensorSpec(blocks, "uint8" if self.scale_dtype == E8M0 else self.scale_dtype),
            zeros=TensorSpec(blocks, "int8") if self.zero_point else None,
            outer=TensorSpec((n if self.outer_by_row else 1,), "float32") if self.outer_scale else None,
        )


def unquantized_format(dtype: str) -> Format:
    """Its one scale is 1. Back ends keep and multiply such a matrix, but never quantize or dequantize it."""
    return Format(WIDE_ELEMENTS[dtype], (WHOLE, WHOLE), "float32")


def exact_dtype(format: Format) -> str:
    """A small float times a small scale is exact in bf16, and anything else needs float32."""
    return "float32" if format.outer_scale or format.scale_dtype in FLOAT_DTYPES else "bfloat16"


def widened(format: Format, dtype: str) -> str | Format:
    """The same values as 16-bit floats under a float32 scale, or as that dtype alone if none is left.

    A code is exact in 16 bits, and so is a small float times its one-byte scale, given the range.
    """
    if format.outer_scale:
        return Format(WIDE_ELEMENTS[dtype], (1 if format.outer_by_row else WHOLE, WHOLE), "float32")
    return Format(WIDE_ELEMENTS[dtype], format.block, "float32") if format.scale_dtype == "float32" else dtype


def spans_rows(format: Format) -> bool:
    """Whether it has a scale for the whole matrix."""
    return format.outer_scale or format.block == (WHOLE, WHOLE)
