"""A float matrix to quantized tensors, in two passes: one for the scales and one for the codes.

The bytes are those of the CPU kernels, so each operation here is the IEEE float32 operation that they do.
"""

from collections.abc import Iterator
from functools import cached_property, reduce
from math import floor, log2
from typing import NamedTuple

from qlayers._engines.fallback.codecs import (
    INFINITY_BITS,
    NAN_FIELDS,
    is_nan,
    is_zero,
    magnitude_bits,
    narrow,
    pack,
    round_to_even,
    to_small_float,
)
from qlayers._engines.fallback.decoder import Tiling, decode, decode_scales, row_slices
from qlayers._framework.arrays import Array, concat
from shared_kernels.formats import (
    E4M3,
    E8M0,
    FLOAT_DTYPES,
    WHOLE,
    Element,
    Format,
    QuantTensors,
    float_layout,
)

# The reciprocal of this outer scale, divided by the smallest block scale, is still finite.
SMALLEST_OUTER = 2.0**-120


class Ranges(NamedTuple):
    """Magnitudes per block, as int32 bits. Compared so, NaN beats everything on every device."""

    above: Array  # max(w, 0, eps)
    below: Array  # -min(w, 0)

    @property
    def largest(self) -> Array:
        return self.above.at_least(self.below)


class Quantizer:
    """Finds the tensors of `source`, `[n, k]` and not empty, that are not given. FP8 is held as uint8."""

    def __init__(
        self,
        format: Format,
        source: Array,
        scales: Array | None,
        outer: Array | None = None,
        eps: float = 0.0,
    ) -> None:
        self._format, self._source, self._eps = format, source, eps
        self.outer = (outer or self._find_outer()) if format.outer_scale else None
        self.scales = scales or self._find_scales()
        self.zeros = self._find_zeros() if format.zero_point else None

    def codes(self) -> Iterator[tuple[slice, Array]]:
        """Slices of rows, and their codes as uint8."""
        format, element = self._format, self._format.element
        for rows, tiling, tiles in self._slices():
            scales = decode_scales(format, tiling.share(self.scales))
            outer = self.outer
            if outer and format.outer_by_row:
                outer = outer[rows].reshape(tiles.shape[0], 1, 1, 1)
            ratios = _unscale(format, tiles, scales, outer)
            if element.is_integer:
                fields = _to_integer(element, ratios, self.zeros and tiling.share(self.zeros))
            else:
                fields = to_small_float(element, ratios.replaced(is_nan(scales), 0))
            yield rows, pack(element.bits, tiling.join(fields))

    def _find_outer(self) -> Array:
        """The scale of one block whose codes span the block scales times the elements."""
        largest = self._ranges.largest.max(1).max(0).reshape(1)
        outer = (largest.view("float32") / (E4M3.high * self._format.element.high)).at_least(SMALLEST_OUTER)
        return _flag_non_finite(outer.view("int32"), largest, "float32").view("float32")

    def _find_scales(self) -> Array:
        format, ranges = self._format, self._ranges
        dtype, largest = format.scale_dtype, ranges.largest
        if dtype in FLOAT_DTYPES:
            fields = _round_scale(_exact_scale(format, ranges), dtype)
        elif dtype == E8M0:
            fields = _power_of_two(format, largest)
        else:
            fields = _scale_within_outer(format.element, largest, self.outer and self.outer.column())
        fields = _flag_non_finite(fields, largest, dtype)
        return _as_float(fields, dtype) if dtype in FLOAT_DTYPES else fields.to("uint8")

    def _find_zeros(self) -> Array:
        half, scales = 2 ** (self._format.element.bits - 1), self.scales.to("float32")
        zeros = round_to_even(_quotient(self._ranges.below.view("float32"), scales)) - half
        return zeros.at_most(half - 1).replaced(is_nan(scales), 0).to("int32").to("int8")

    @cached_property
    def _ranges(self) -> Ranges:
        aboves, belows = [], []
        for _, _, tiles in self._slices():
            bits, (bands, _, blocks, _) = tiles.view("int32"), tiles.shape
            aboves.append(bits.max(3).max(1).reshape(bands, blocks))
            negatives = magnitude_bits(tiles).replaced(bits > -1, 0)
            belows.append(negatives.max(3).max(1).reshape(bands, blocks))
        above, below = (
            reduce(Array.at_least, parts) if self._format.block[0] == WHOLE else concat(parts, 0)
            for parts in (aboves, belows)
        )
        eps = above.space.constant(max(0.0, self._eps)).view("int32")
        return Ranges(above.at_least(eps), below)

    def _slices(self) -> Iterator[tuple[slice, Tiling, Array]]:
        n, k = self._source.shape
        for rows in row_slices(self._format, n, k):
            tiling = Tiling(self._format, rows, k)
            yield rows, tiling, tiling.split(self._source[rows].to("float32"))


def round_trip(format: Format, x: Array, scale: Array | None) -> Array:
    """What quantizing leaves of activations. `scale` is static: one, or one a row if the format has that."""
    if format.outer_scale:
        found = Quantizer(format, x, None, scale)
    else:
        found = Quantizer(format, x, scale and scale.column())
    codes = concat([codes for _, codes in found.codes()], 0)
    signed = format.element.storage == "int8"
    tensors = QuantTensors(codes.view("int8") if signed else codes, found.scales, found.zeros, found.outer)
    return decode(format, tensors, x.shape[1])


def _exact_scale(format: Format, ranges: Ranges) -> Array:
    element, above, below = format.element, ranges.above.view("float32"), ranges.below.view("float32")
    if format.zero_point:
        intervals = 2**element.bits - 1
        return above / intervals + below / intervals
    return (above / element.high).at_least(below / -element.low)


def _round_scale(scales: Array, dtype: str) -> Array:
    """Fields. To nearest, but upward among subnormals, whose coarse steps would clip the block."""
    if dtype == "float32":
        return scales.view("int32")
    layout = float_layout(dtype)
    infinity = 2**layout.exponent - 1 << layout.mantissa
    fields = narrow(layout, scales).at_most(infinity)
    nearest = _as_float(fields, dtype).to("float32")
    return fields.replaced((nearest < layout.smallest_normal) & (nearest < scales), fields + 1)


def _power_of_two(format: Format, largest: Array) -> Array:
    element = format.element
    if format.scale_rounding == "up":
        bits = (largest.view("float32") / element.high).view("int32")
        return ((bits - 1) // 2**23 + 1).replaced(bits < 2**22 + 1, 0)
    if format.scale_rounding == "even":
        largest += 2 ** (22 - float_layout(element.name).mantissa)
    return (largest // 2**23 - floor(log2(element.high))).at_least(0)


def _scale_within_outer(element: Element, largest: Array, outer: Array | None) -> Array:
    scales, smallest = largest.view("float32") / element.high, float_layout(E4M3.name).smallest_normal
    if outer:
        scales /= outer
    return to_small_float(E4M3, scales.replaced(scales < smallest, smallest))


def _flag_non_finite(fields: Array, largest: Array, dtype: str) -> Array:
    return fields.replaced(largest > INFINITY_BITS - 1, NAN_FIELDS[dtype])


def _as_float(fields: Array, dtype: str) -> Array:
    return (fields if dtype == "float32" else pack(16, fields)).view(dtype)


def _quotient(values: Array, scales: Array) -> Array:
    return (values / scales).replaced(is_zero(scales), 0)


def _unscale(format: Format, values: Array, scales: Array, outer: Array | None) -> Array:
    """MX and NVFP4 take the forms that give the same bytes as torchao."""
    if format.scale_dtype in FLOAT_DTYPES:
        return _quotient(values, scales)
    if format.scale_dtype == E8M0:
        return values / scales.replaced(scales < 2.0**-126, 1 if format.scale_rounding == "up" else 2.0**-126)
    one = scales.like(1)
    return (values * ((one / outer if outer else one) / scales)).replaced(is_zero(scales), 0)


def _to_integer(element: Element, ratios: Array, zeros: Array | None) -> Array:
    codes, low = round_to_even(ratios), element.low
    if zeros:
        codes, low = codes + zeros.to("float32"), -(2 ** (element.bits - 1))
    codes = codes.at_least(low).at_most(element.high).replaced(is_nan(ratios), 0)
    return (codes.to("int32") + (element.offset + 2**element.bits)) % 2**element.bits
