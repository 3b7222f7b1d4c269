"""Conversions between floats and the bits of narrower numbers."""

import triton
import triton.language as tl

from shared_kernels import formats
from shared_kernels.triton.codec import number

E4M3 = tl.constexpr(number(formats.E4M3))
INFINITY_BITS = tl.constexpr(0x7F800000)
NAN_BITS = tl.constexpr(0x7FC00000)
BOTH = tl.constexpr(0x10001)  # Times this, a constant stands in both halves of a word.


@triton.jit
def bits_of(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Keeps a NaN."""
    return tl.where(value < low, low, tl.where(value > high, high, value))


@triton.jit
def nearest_integer(value: tl.tensor) -> tl.tensor:
    """As int32, with ties to even, saturating far beyond any code."""
    # Floats near 1.5 * 2^23 are spaced like the integers, so the sum does the rounding.
    return bits_of(clamp(value, -1024.0, 1024.0) + 12582912.0) - 0x4B400000


@triton.jit
def _shift_and_round(bits: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return (bits + (bits >> COUNT & 1) + ((1 << COUNT - 1) - 1)) >> COUNT


@triton.jit
def decode(pairs: tl.tensor, CODEC: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Words with a field in each half to twice as many floats, which count in the element's `unit`.

    The fields are moved to the low end of two 16-bit floats, whose subnormals continue the scale of
    integers and small floats alike. One multiplication then gives the exact value.
    The code of NaN comes out as a number above the largest.
    """
    NUMBER: tl.constexpr = CODEC.element
    MANTISSA: tl.constexpr = 10 if tl.float16 == DTYPE else 7
    BIAS: tl.constexpr = DTYPE.exponent_bias
    FACTOR: tl.constexpr = NUMBER.unit * 2.0 ** (BIAS - (NUMBER.bias if NUMBER.exponent else 1 - MANTISSA))
    if NUMBER.exponent != 0:
        SIGN: tl.constexpr = 1 << NUMBER.bits - 1
        SHIFT: tl.constexpr = MANTISSA - NUMBER.mantissa
        pairs = (pairs & SIGN * BOTH) << 16 - NUMBER.bits | (pairs & (SIGN - 1) * BOTH) << SHIFT
    if tl.float32 == DTYPE:
        values = float_of(tl.interleave(pairs << 16, pairs >> 16 << 16))
    else:
        values = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    return values * FACTOR - NUMBER.unit * NUMBER.middle


@triton.jit
def encode_float(value: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    """Float32 to int32 fields, saturating. NaN becomes 0 in the elements that cannot hold it."""
    SMALLEST_NORMAL: tl.constexpr = 2.0 ** (1 - NUMBER.bias)
    DROPPED: tl.constexpr = 23 - NUMBER.mantissa
    magnitude = clamp(tl.abs(value), 0.0, NUMBER.high)
    normal = _shift_and_round(bits_of(magnitude) - (127 - NUMBER.bias << 23), DROPPED)
    # Floats as large as this anchor are spaced like the subnormals, so adding it does the rounding.
    subnormal = bits_of(magnitude + SMALLEST_NORMAL * 2.0**DROPPED) & 0xFF
    sign = bits_of(value) >> 31 & 1 << NUMBER.bits - 1
    fields = tl.where(magnitude < SMALLEST_NORMAL, subnormal, normal) | sign
    return tl.where(value != value, 0x7F if NUMBER.has_nan else 0, fields)


@triton.jit
def nearest_float(value: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    """What `encode_float` stands for, in fewer steps."""
    magnitude = tl.where(tl.abs(value) > NUMBER.high, NUMBER.high, tl.abs(value))
    binade = tl.maximum(float_of(bits_of(magnitude) & INFINITY_BITS), 2.0 ** (1 - NUMBER.bias))
    anchor = binade * 2.0 ** (23 - NUMBER.mantissa)
    nearest = float_of(bits_of(magnitude + anchor - anchor) | bits_of(value) & -(1 << 31))
    return nearest if NUMBER.has_nan else tl.where(value != value, 0.0, nearest)


@triton.jit
def decode_scale(stored: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    if CODEC.scale_dtype == "float8_e8m0fnu":
        exponent = stored.to(tl.int32)
        bits = tl.where(exponent == 0, 1 << 22, exponent << 23)  # 2^-127 is subnormal.
        scale = float_of(tl.where(exponent == 0xFF, NAN_BITS, bits))
    elif CODEC.scale_dtype == "float8_e4m3fn":
        field = stored.to(tl.int32)
        bits = tl.where(field & 0x7F == 0x7F, NAN_BITS, field >> 7 << 31 | (field & 0x7F) << 20)
        scale = float_of(bits) * 2.0**120  # the difference of the exponent biases
    else:
        scale = stored.to(tl.float32)
    return scale


@triton.jit
def encode_scale(scale: tl.tensor, finite: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """A scale as it is stored. Where it is not `finite`, that is the same NaN on every device.

    A 16-bit scale rounds to nearest, but upward among subnormals, whose coarse steps would clip the block.
    """
    if CODEC.scale_dtype == "float8_e8m0fnu":
        stored = tl.where(finite, bits_of(scale) >> 23, 0xFF).to(tl.uint8)
    elif CODEC.scale_dtype == "float8_e4m3fn":
        stored = tl.where(finite, encode_float(scale, E4M3), 0x7F).to(tl.uint8)
    elif CODEC.scale_dtype == "bfloat16":
        bits = _shift_and_round(bits_of(scale), 16)
        bits += ((bits < 0x80) & (bits << 16 < bits_of(scale))).to(tl.int32)
        stored = tl.where(finite, bits, 0x7FC0).to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif CODEC.scale_dtype == "float16":
        nearest = scale.to(tl.float16)
        bits = nearest.to(tl.int16, bitcast=True).to(tl.int32)
        bits += ((bits < 0x400) & (nearest.to(tl.float32) < scale)).to(tl.int32)
        stored = tl.where(finite, bits, 0x7E00).to(tl.int16).to(tl.float16, bitcast=True)
    else:
        stored = float_of(tl.where(finite, bits_of(scale), NAN_BITS))
    return stored
