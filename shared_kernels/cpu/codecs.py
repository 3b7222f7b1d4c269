"""Conversions between float32 vectors and the bits of narrower numbers."""

import operator
from functools import reduce
from math import gcd

from shared_kernels.cpu.jit import FEATURES, TRIPLE
from shared_kernels.cpu.simd import F16, F32, I8, I16, I32, Pointer, Value, is_nan, join, math, minimum, where
from shared_kernels.formats import E4M3, Element, FloatLayout, float_layout

STEP = 16  # Values handled at a time. The codes of a step fill whole bytes, whatever their width.

INFINITY_BITS = 0x7F800000
NAN_BITS = 0x7FC00000

# Elsewhere LLVM would call a conversion routine that Numba does not link.
_CONVERTS_HALVES = "f16c" in FEATURES or TRIPLE.startswith(("aarch64", "arm64"))


HALF = FloatLayout(5, 10)


def _shift_and_round(bits: Value, count: int) -> Value:
    """To nearest, with ties to even."""
    return (bits + (bits >> count & 1) + (2 ** (count - 1) - 1)) >> count


def _narrow(layout: FloatLayout, value: Value) -> Value:
    """The nearest float of `layout` to a value within its range, as int32 fields."""
    magnitude = math("fabs", value)
    rebiased = magnitude.view(I32) - (127 - layout.bias << 23)
    normal = _shift_and_round(rebiased, 23 - layout.mantissa)
    # Floats as large as `anchor` are spaced like the subnormals, so adding it does the rounding.
    anchor = magnitude.like(layout.smallest_normal * 2 ** (23 - layout.mantissa))
    subnormal = (magnitude + anchor).view(I32) - anchor.view(I32)
    sign = value.view(I32) >> 31 & 1 << layout.exponent + layout.mantissa
    return where(magnitude < layout.smallest_normal, subnormal, normal) | sign


def from_bfloat16(bits: Value) -> Value:
    return (bits.to(I32) << 16).view(F32)


def to_bfloat16(value: Value) -> Value:
    return where(is_nan(value), NAN_BITS >> 16, _shift_and_round(value.view(I32), 16)).to(I16)


def from_float16(bits: Value) -> Value:
    if _CONVERTS_HALVES:
        return bits.view(F16).to(F32)
    field = bits.to(I32) & 0x7FFF
    normal = where(field > 0x7BFF, field << 13 | INFINITY_BITS, (field << 13) + (127 - HALF.bias << 23))
    magnitude = where(field < 0x400, (field.to(F32) * 2.0**-24).view(I32), normal)
    return (magnitude | bits.to(I32) & -(2**31)).view(F32)


def to_float16(value: Value) -> Value:
    if _CONVERTS_HALVES:
        return value.to(F16).view(I16)
    bounded = math("copysign", minimum(math("fabs", value), 2.0**16), value)  # This encodes as infinity.
    return where(is_nan(value), 0x7E00, _narrow(HALF, bounded)).to(I16)


def from_e8m0(byte: Value) -> Value:
    exponent = byte.to(I32) & 0xFF
    bits = where(exponent.equals(0), 1 << 22, exponent << 23)  # 2^-127 is subnormal.
    return where(exponent.equals(0xFF), NAN_BITS, bits).view(F32)


def to_e8m0(power_of_two: Value) -> Value:
    return (power_of_two.view(I32) >> 23).to(I8)


def from_small_float(element: Element, fields: Value) -> Value:
    """Decode fields at the top of int16 lanes by way of float16, which has room for all of them."""
    layout = float_layout(element.name)
    magnitude_mask = 2 ** (element.bits - 1) - 1 << HALF.mantissa - layout.mantissa
    half = fields >> HALF.exponent - layout.exponent & (magnitude_mask | -(2**15))
    if element == E4M3:
        half |= half + 0x80 & 0x4000  # Only NaN, all ones, carries into the spare exponent bit.
    return from_float16(half) * 2.0 ** (HALF.bias - layout.bias)


def to_small_float(element: Element, value: Value) -> Value:
    """Int32 fields, saturating. NaN becomes 0 in the elements that cannot hold it."""
    bounded = math("copysign", minimum(math("fabs", value), element.high), value)
    return where(is_nan(value), 0x7F if element == E4M3 else 0, _narrow(float_layout(element.name), bounded))


def load_codes(element: Element, address: Value) -> Value:
    """A step of codes as float32. Integers still include the element's offset."""
    bits = element.bits
    if bits == 32:
        return Pointer(address).load(STEP)
    if bits == 16:
        return (from_bfloat16 if element.name == "bfloat16" else from_float16)(
            Pointer(address, I16).load(STEP)
        )
    if element.is_integer and bits == 8:
        return Pointer(address, I8).load(STEP).to(F32)
    if element.is_integer:
        # Broadcasting a word from memory is free, which a byte shuffle is not.
        shifts = list(range(0, 32, bits))
        words = [Pointer(address, I32)[word].take([0] * len(shifts)) for word in range(STEP * bits // 32)]
        return join(*((word >> shifts & 2**bits - 1).to(F32) for word in words))

    stream = Pointer(address, I8).load(STEP * bits // 8)
    if bits == 8:
        return from_small_float(element, stream.to(I16) << 8)
    # Each lane takes the byte in which its field ends, and the byte before.
    ends = [(lane + 1) * bits - 1 for lane in range(STEP)]
    pairs = stream.take(max(end // 8 - back, 0) for end in ends for back in (1, 0)).view(I16)
    return from_small_float(element, pairs << [7 - end % 8 for end in ends])


def store_fields(element: Element, address: Value, fields: Value) -> None:
    """Write a step of int32 fields as a bit stream."""
    bits = element.bits
    per_word = 8 // gcd(8, bits)  # the fewest fields that fill whole bytes
    shifted = (fields.take(range(i, STEP, per_word)) << i * bits for i in range(per_word))
    stream = reduce(operator.or_, shifted).view(I8)
    used = (byte for byte in range(stream.lanes) if byte % 4 < per_word * bits // 8)
    Pointer(address, I8).store(stream.take(used))
