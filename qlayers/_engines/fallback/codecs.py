"""Narrow numbers to and from float32, by int32 and float32 arithmetic alone.

A field is the bits of one narrow number, held in an int32.
"""

from functools import reduce
from math import gcd
from operator import or_

from qlayers._framework.arrays import Array, concat
from shared_kernels.formats import E4M3, E8M0, Element, FloatLayout, ceil_div, float_layout

SIGN_BIT, MAGNITUDE_BITS, INFINITY_BITS = -(2**31), 2**31 - 1, 0x7F800000
NAN_FIELDS = {"float32": 0x7FC00000, "bfloat16": 0x7FC0, "float16": 0x7E00, E4M3.name: 0x7F, E8M0: 0xFF}


def is_nan(values: Array) -> Array:
    return values.view("int32") & MAGNITUDE_BITS > INFINITY_BITS


def is_zero(values: Array) -> Array:
    """By bits, because to Paddle floats within 1e-8 are equal."""
    return (values.view("int32") & MAGNITUDE_BITS).equals(0)


def round_to_even(values: Array) -> Array:
    """Exact up to 2^22, and near enough beyond. A device's own `round` may take ties away from zero."""
    return values + 1.5 * 2**23 - 1.5 * 2**23


def narrow(layout: FloatLayout, magnitudes: Array) -> Array:
    """The fields of the nearest floats of `layout`, with ties to even, for magnitudes within its range."""
    dropped = 23 - layout.mantissa
    bits = magnitudes.view("int32") - (127 - layout.bias << 23)
    normal = bits + (bits >> dropped & 1) + (2 ** (dropped - 1) - 1) >> dropped
    # Floats as large as `anchor` are spaced like the subnormals, so adding it does the rounding.
    anchor = magnitudes.like(layout.smallest_normal * 2**dropped)
    subnormal = (magnitudes + anchor).view("int32") - anchor.view("int32")
    return normal.replaced(magnitudes < layout.smallest_normal, subnormal)


def to_small_float(element: Element, values: Array) -> Array:
    """Saturates. NaN becomes 0 in the elements that cannot hold it."""
    bits = values.view("int32")
    magnitudes = bits & MAGNITUDE_BITS
    fields = narrow(float_layout(element.name), magnitudes.view("float32").at_most(element.high))
    fields |= bits >> 31 & 1 << element.bits - 1
    return fields.replaced(magnitudes > INFINITY_BITS, NAN_FIELDS.get(element.name, 0))


def from_small_float(element: Element, fields: Array) -> Array:
    layout, sign = float_layout(element.name), 1 << element.bits - 1
    magnitudes = fields & sign - 1
    normal = (magnitudes << 23 - layout.mantissa) + (127 - layout.bias << 23)
    subnormal = magnitudes.to("float32") * (layout.smallest_normal / 2**layout.mantissa)
    bits = normal.replaced(magnitudes < 1 << layout.mantissa, subnormal.view("int32"))
    if element.name in NAN_FIELDS:
        bits = bits.replaced(magnitudes.equals(NAN_FIELDS[element.name]), NAN_FIELDS["float32"])
    return bits.replaced(fields > sign - 1, bits | SIGN_BIT).view("float32")


def from_e8m0(fields: Array) -> Array:
    bits = (fields << 23).at_least(1 << 22)  # 2^-127 is subnormal.
    return bits.replaced(fields.equals(NAN_FIELDS[E8M0]), NAN_FIELDS["float32"]).view("float32")


def pack(bits: int, fields: Array) -> Array:
    """Rows of fields as streams of bytes, in uint8."""
    rows, count = fields.shape
    return _regroup(fields, bits, 8).resized(rows, ceil_div(count * bits, 8)).to("uint8")


def unpack(bits: int, stream: Array) -> Array:
    """The fields in rows of bytes, and perhaps a few more at the end of each."""
    return _regroup(stream.to("int32"), 8, bits)


def _regroup(fields: Array, old: int, new: int) -> Array:
    """Rows of `old`-bit fields, cut into `new`-bit ones."""
    if old == new:
        return fields
    word_bits = old * new // gcd(old, new)
    per_word, (rows, count) = word_bits // old, fields.shape
    length = ceil_div(count, per_word)
    groups = fields.resized(rows, length * per_word).reshape(rows, length, per_word)
    words = reduce(or_, (groups[:, :, i : i + 1] << i * old for i in range(per_word)))
    pieces = [words >> shift & 2**new - 1 for shift in range(0, word_bits, new)]
    return concat(pieces, 2).reshape(rows, length * len(pieces))
