"""Quantized tensors to float32, a slice of rows at a time."""

from collections.abc import Iterator

from qlayers._engines.fallback.codecs import from_e8m0, from_small_float, unpack
from qlayers._framework.arrays import Array, Workspace
from qlayers._framework.protocol import Tensor
from shared_kernels.formats import (
    E4M3,
    E8M0,
    WHOLE,
    WIDE_ELEMENTS,
    Element,
    Format,
    QuantTensors,
    ceil_div,
    round_up,
)

SLICE_VALUES = 2**22  # 16 MB of float32: enough work to hide a launch, and little memory.


def row_slices(format: Format, n: int, row_values: int) -> Iterator[slice]:
    """Slices of about SLICE_VALUES that cut no block, unless it spans all rows."""
    height = round_up(max(SLICE_VALUES // row_values, 1), 1 if format.block[0] == WHOLE else format.block[0])
    return (slice(top, min(top + height, n)) for top in range(0, n, height))


class Tiling:
    """Some rows of a matrix as `[bands, block rows, blocks, block columns]`, over which scales broadcast."""

    def __init__(self, format: Format, rows: slice, k: int) -> None:
        self._size = n, k = rows.stop - rows.start, k
        height, width = map(min, format.block_shape(n, k), self._size)
        self._shape = ceil_div(n, height), height, ceil_div(k, width), width
        first = 0 if format.block[0] == WHOLE else rows.start // format.block[0]
        self._bands = slice(first, first + self._shape[0])

    def split(self, values: Array) -> Array:
        bands, height, blocks, width = self._shape
        return values.resized(bands * height, blocks * width).reshape(*self._shape)

    def join(self, tiles: Array) -> Array:
        bands, height, blocks, width = self._shape
        return tiles.reshape(bands * height, blocks * width).resized(*self._size)

    def share(self, per_block: Array) -> Array:
        """These rows' part of the whole matrix's scales or zero points."""
        bands, _, blocks, _ = self._shape
        return per_block[self._bands].reshape(bands, 1, blocks, 1)


def decode_scales(format: Format, scales: Array) -> Array:
    """FP8 scales are given as uint8."""
    if format.scale_dtype == E8M0:
        return from_e8m0(scales.to("int32"))
    if format.scale_dtype == E4M3.name:
        return from_small_float(E4M3, scales.to("int32"))
    return scales.to("float32")


class Decoder:
    """Reads tensors in which FP8 is given as uint8."""

    def __init__(self, format: Format, tensors: QuantTensors[Array], k: int) -> None:
        self._format, self._quantized, self._k = format, tensors, k
        self._table = _table(format.element, tensors.codes)

    def __getitem__(self, rows: slice) -> Array:
        """`(decode(code) - zero) * scale * outer`, for one of `row_slices`."""
        format, (codes, scales, zeros, outer) = self._format, self._quantized
        assert scales
        tiling = Tiling(format, rows, self._k)
        tiles = tiling.split(self._values(codes[rows]))
        if zeros:
            tiles -= tiling.share(zeros).to("float32")
        tiles *= decode_scales(format, tiling.share(scales))
        values = tiling.join(tiles)
        if outer and format.outer_by_row:
            outer = outer[rows].reshape(values.shape[0], 1)
        return values * outer if outer else values

    def _values(self, codes: Array) -> Array:
        if (name := self._format.element.name) in WIDE_ELEMENTS:
            return codes.view(name).to("float32")
        if not self._table:
            return codes.to("float32")
        bits = self._format.element.bits
        return self._table.take(unpack(bits, codes) if 8 % bits else codes.to("int32"))


def decode(format: Format, x: QuantTensors[Array], k: int) -> Array:
    return Decoder(format, x, k)[slice(0, x.codes.shape[0])]


def as_arrays(space: Workspace, tensors: QuantTensors[Tensor]) -> QuantTensors[Array]:
    """FP8 becomes uint8, since a device may be unable even to slice it."""
    return tensors.map(space.array).map(lambda a: a.view("uint8") if a.dtype == E4M3.storage else a)


def _table(element: Element, codes: Array) -> Array | None:
    """The values in each byte, or in each field if those straddle bytes. None where a cast will do."""
    if element.storage == "int8" or element.name in WIDE_ELEMENTS:
        return None
    count = 2**element.bits if 8 % element.bits else 256
    fields = codes.space.arange(count).reshape(count, 1)
    if 8 % element.bits == 0:
        fields = unpack(element.bits, fields)
    return (
        (fields - element.offset).to("float32") if element.is_integer else from_small_float(element, fields)
    )
