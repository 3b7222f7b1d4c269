"""Quantized tensors to floats, a slice of rows at a time: one look-up or cast, and one multiply."""

from collections.abc import Iterator

from qlayers._engines import floor
from qlayers._engines.fallback.codecs import look_up, unpack
from qlayers._framework.arrays import Array, Workspace, concat
from qlayers._framework.protocol import Device, Tensor
from shared_kernels.formats import (
    E4M3,
    E8M0,
    FLOAT_DTYPES,
    WHOLE,
    WIDE_ELEMENTS,
    Format,
    QuantTensors,
    ceil_div,
    round_up,
)

SLICE_VALUES = 2**22  # 16 MB of float32: enough work to hide a launch, and little memory.
FLOAT32_PLATFORMS = ("cpu",)  # Its 16-bit products are slow, and Paddle has none.
FREE_ROWS = 256  # Off the CPU, a product with so many rows takes about as long as reading the weight.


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


def operand_dtype(device: Device, dtype: str) -> str:
    """What a layer of `dtype` multiplies in."""
    return "float32" if device.platform in FLOAT32_PLATFORMS else dtype


def decode_scales(format: Format, scales: Array, dtype: str = "float32") -> Array:
    """FP8 scales are given as uint8."""
    if format.scale_dtype in FLOAT_DTYPES:
        return scales.as_dtype(dtype)
    return look_up(format.scale_dtype, scales.column(), dtype).reshape(*scales.shape)


class Decoder:
    """Reads tensors in which FP8 is given as uint8."""

    def __init__(self, format: Format, tensors: QuantTensors[Array], k: int) -> None:
        self._format, self._tensors, self._k = format, tensors, k

    def values(self, rows: slice, dtype: str) -> Array:
        """`(decode(code) - zero) * scale * outer`, rounded once to `dtype`."""
        format, (_, scales, _, outer) = self._format, self._tensors
        assert scales
        if format.element.name in WIDE_ELEMENTS:
            return self._codes(rows, dtype)
        if above := rows.start % max(format.block[0], 1):  # A tiling starts at the top of a block.
            return self.values(slice(rows.start - above, rows.stop), dtype)[above:]
        tiling, exact = Tiling(format, rows, self._k), self._exact_dtype(dtype)
        tiles = self._tiles(tiling, rows, exact)
        factors = decode_scales(format, tiling.share(scales), exact)
        if format.block == (1, WHOLE) and format.element.is_integer:
            values = tiling.join(tiles).rows_times(factors.column())
        else:
            values = tiling.join(tiles * factors)
        if outer:
            values *= outer[rows].column() if format.outer_by_row else outer
        return values.as_dtype(dtype)

    def most_values(self, dtype: str) -> int:
        """How many to decode at once for a product. A CPU gains nothing from large ops."""
        if self._tensors.codes.space.device.platform == "cpu":
            return SLICE_VALUES
        return floor.SCRATCH_VALUES // (4 if self._exact_dtype(dtype) == "float32" else 1)

    def sums(self, x: Array) -> Array:
        """`x @ W^T` in float32. Where it can, it scales the sums, which spares a pass over the weight."""
        format, (codes, scales, _, _), k = self._format, self._tensors, self._k
        assert scales
        (tokens, _), n, groups = x.shape, codes.shape[0], scales.shape[1]
        parts = floor.row_parts(n, k, self.most_values(x.dtype))
        if not self._scales_sums(x, n, groups):
            return concat([x @ self.values(rows, x.dtype) for rows in parts], 1)
        if groups > 1:
            x = _by_group(x, groups, format.block[1])
        sums = concat([x @ self._unscaled(rows, x.dtype) for rows in parts], 1).reshape(tokens, groups, n)
        sums *= decode_scales(format, scales).T
        return (sums.sum(1) if groups > 1 else sums).reshape(tokens, n)

    def _scales_sums(self, x: Array, n: int, groups: int) -> bool:
        format, space = self._format, x.space
        if format.block[0] not in (1, WHOLE) or format.outer_scale or format.element.name in WIDE_ELEMENTS:
            return False
        if x.dtype == "float16" and not space.widens:  # Unscaled sums could overflow.
            return False
        is_worthwhile = n * self._k > SLICE_VALUES and space.device.platform not in FLOAT32_PLATFORMS
        return groups == 1 or (is_worthwhile and x.shape[0] * groups <= FREE_ROWS)

    def _unscaled(self, rows: slice, dtype: str) -> Array:
        tiling = Tiling(self._format, rows, self._k)
        if self._tensors.zeros:
            return tiling.join(self._tiles(tiling, rows, dtype))
        return self._codes(rows, dtype).resized(rows.stop - rows.start, self._k)

    def _exact_dtype(self, dtype: str) -> str:
        """Codes are exact in any dtype. If the scales are too, only their product is rounded."""
        format = self._format
        holds_scales = format.scale_dtype == dtype or (format.scale_dtype, dtype) == (E8M0, "bfloat16")
        return dtype if holds_scales and not format.outer_scale else "float32"

    def _tiles(self, tiling: Tiling, rows: slice, dtype: str) -> Array:
        tiles, zeros = tiling.split(self._codes(rows, dtype)), self._tensors.zeros
        return tiles - tiling.share(zeros).to(dtype) if zeros else tiles

    def _codes(self, rows: slice, dtype: str) -> Array:
        element, codes = self._format.element, self._stored(rows)
        if element.name in WIDE_ELEMENTS:
            return codes.view(element.name).as_dtype(dtype)
        if element.storage == "int8":
            return codes.to(dtype)
        return look_up(element.name, unpack(element.bits, codes) if 8 % element.bits else codes, dtype)

    def _stored(self, rows: slice) -> Array:
        return self._tensors.codes[rows]


def _by_group(x: Array, groups: int, width: int) -> Array:
    """A row for each token and group, which is zero outside that group."""
    (tokens, k), space = x.shape, x.space
    inside = (space.arange(k) // width).equals(space.arange(groups).column())
    return x.like(0).replaced(inside, x.reshape(tokens, 1, k)).reshape(tokens * groups, k)


def decode(format: Format, x: QuantTensors[Array], k: int) -> Array:
    return Decoder(format, x, k).values(slice(0, x.codes.shape[0]), "float32")


def as_arrays(space: Workspace, tensors: QuantTensors[Tensor]) -> QuantTensors[Array]:
    """FP8 becomes uint8, since a device may be unable even to slice it."""
    return tensors.map(space.array).map(lambda a: a.view("uint8") if a.dtype == E4M3.storage else a)
