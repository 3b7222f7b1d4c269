"""Narrow numbers to and from floats, by int32 and float32 arithmetic alone.

A field is the bits of one narrow number, held in an int32. XPU has no integer bit operations, so
fields are shifted by multiplying and dividing, and masked by taking remainders.
"""

from functools import cache, reduce
from math import gcd
from operator import add

import numpy as np

from qlayers._config.schemes import ELEMENTS
from qlayers._framework.arrays import Array, concat
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Device, Framework, Tensor
from shared_kernels.formats import E4M3, E8M0, FLOAT_DTYPES, Element, FloatLayout, ceil_div, float_layout

SIGN_BIT, INFINITY_BITS = -(2**31), 0x7F800000
NAN_FIELDS = {"float32": 0x7FC00000, "bfloat16": 0x7FC0, "float16": 0x7E00, E4M3.name: 0x7F, E8M0: 0xFF}


def magnitude_bits(values: Array) -> Array:
    bits = values.view("int32")
    return bits.replaced(bits < 0, bits - SIGN_BIT)


def is_nan(values: Array) -> Array:
    return magnitude_bits(values) > INFINITY_BITS


def is_zero(values: Array) -> Array:
    """By bits, because to Paddle floats within 1e-8 are equal."""
    return magnitude_bits(values).equals(0)


def round_to_even(values: Array) -> Array:
    """Exact up to 2^22, and near enough beyond. A device's own `round` may take ties away from zero."""
    return values + 1.5 * 2**23 - 1.5 * 2**23


def narrow(layout: FloatLayout, magnitudes: Array) -> Array:
    """The fields of the nearest floats of `layout`, with ties to even, for magnitudes within its range."""
    step = 2 ** (23 - layout.mantissa)
    bits = magnitudes.view("int32") - (127 - layout.bias << 23)
    normal = (bits + bits // step % 2 + (step // 2 - 1)) // step
    # Floats as large as `anchor` are spaced like the subnormals, so adding it does the rounding.
    anchor = magnitudes.like(layout.smallest_normal * step)
    subnormal = (magnitudes + anchor).view("int32") - anchor.view("int32")
    return normal.replaced(magnitudes < layout.smallest_normal, subnormal)


def to_small_float(element: Element, values: Array) -> Array:
    """Saturates. NaN becomes 0 in the elements that cannot hold it."""
    magnitudes = magnitude_bits(values)
    fields = narrow(float_layout(element.name), magnitudes.view("float32").at_most(element.high))
    fields = fields.replaced(values.view("int32") < 0, fields + 2 ** (element.bits - 1))
    return fields.replaced(magnitudes > INFINITY_BITS, NAN_FIELDS.get(element.name, 0))


def look_up(name: str, indices: Array, dtype: str) -> Array:
    """The values of an element or of E8M0, for a matrix of bytes, or of fields where those straddle bytes."""
    space = indices.space
    table = space.array(tables(space.framework, space.device)[name, dtype])
    if table.shape[1] == 2 and dtype != "float32":  # Devices gather words faster than pairs of halves.
        return table.view("int32").take(indices.to("int32")).view(dtype)
    return table.take(indices.to("int32"))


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
    words = reduce(add, (groups[:, :, i : i + 1] * 2 ** (i * old) for i in range(per_word)))
    pieces = [words // 2**shift % 2**new for shift in range(0, word_bits, new)]
    return concat(pieces, 2).reshape(rows, length * len(pieces))


@cache
def tables(framework: Framework, device: Device) -> dict[tuple[str, str], Tensor]:
    """What `look_up` reads. They come from the host, which a graph cannot capture, so all come at once."""
    octets = np.arange(256, dtype=np.uint8)[:, None]
    found = {(E8M0, dtype): octets.view(E8M0) for dtype in ("bfloat16", "float32")}
    for element in ELEMENTS.values():
        fields = np.hstack([octets % 16, octets // 16]) if element.bits == 4 else octets[: 2**element.bits]
        values = fields.view(np.int8) - element.offset if element.is_integer else fields.view(element.name)
        found |= {(element.name, dtype): values for dtype in FLOAT_DTYPES}
    return {
        (name, dtype): to_tensor(framework, values.astype(np.float32).astype(dtype), device)
        for (name, dtype), values in found.items()
    }
