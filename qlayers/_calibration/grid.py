"""The numbers that a format can hold, as float32 arrays, and the choice of each block's scale.

Like the solver, this is written in what NumPy, torch and Paddle spell alike. `xp` is one of the three.
"""

from collections.abc import Iterator
from itertools import starmap
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from shared_kernels.formats import E8M0, Format

Array = Any
Trial = tuple[Array, list[Array | None]]  # losses by group and output, and what has them


class Floats(NamedTuple):
    """The values of a float type."""

    mantissa: int
    smallest_normal: float
    smallest: float
    largest: float

    @classmethod
    def of(cls, name: str) -> "Floats":
        if name in (E8M0, "bfloat16", "float32"):  # Well within float32, so that steps stay normal in it.
            return cls(ml_dtypes.finfo(name).nmant, 2.0**-100, 2.0**-100, 2.0**120)
        info = ml_dtypes.finfo(name)
        return cls(info.nmant, *map(float, (info.smallest_normal, info.smallest_subnormal, info.max)))

    def nearest(self, xp: Any, values: Array) -> Array:
        values = values.clip(-self.largest, self.largest)
        steps = 2.0 ** (xp.floor(xp.log2(abs(values).clip(self.smallest_normal, None))) - self.mantissa)
        return (values / steps).round() * steps


class Grid:
    """For a `[K, N]` matrix of whole blocks. Scales and zero points are `[K / width, N]`.

    Where a block spans several outputs, each of them has a copy of its scale.
    """

    def __init__(self, xp: Any, format: Format, block: tuple[int, int]) -> None:
        self.xp, self.format, (self.height, self.width) = xp, format, block
        element = format.element
        self._elements = None if element.is_integer else Floats.of(element.name)
        self._scales = Floats.of(format.scale_dtype)
        self._low = -(2 ** (element.bits - 1)) if format.zero_point else element.low

    def levels(self, ratios: Array, zeros: Array | None) -> Array:
        """The nearest values of `decode(code) - zero`."""
        if self._elements:
            return self._elements.nearest(self.xp, ratios)
        if zeros is None:
            return ratios.round().clip(self._low, self.format.element.high)
        return (ratios.round() + zeros).clip(self._low, self.format.element.high) - zeros

    def storable(self, scales: Array) -> Array:
        """The nearest positive scales that the format holds."""
        return self._scales.nearest(self.xp, scales.clip(self._scales.smallest, None))

    def pooled(self, values: Array, reduce: Any) -> Array:
        """Each output's item of `[..., N]`, replaced by what `reduce` makes of all those in its block."""
        if self.height == 1:
            return values
        bands = values.reshape([-1, self.height])
        return (self.xp.zeros_like(bands) + reduce(bands, 1)[:, None]).reshape(values.shape)

    def candidates(self, weight: Array) -> Iterator[tuple[Array, Array | None]]:
        """Scales and zero points that are worth trying."""
        xp, element = self.xp, self.format.element
        groups = weight.reshape([-1, self.width, weight.shape[1]])
        above, below = (self.pooled(xp.amax(side, 1).clip(0, None), xp.amax) for side in (groups, -groups))
        if self.format.zero_point:
            widest = (above + below) / (element.high - self._low)
        else:
            widest = xp.maximum(above / element.high, below / -element.low)
        for ratio in self._ratios():
            scales = self.storable(widest * ratio)
            centered = (below - above) / (2 * scales) - 0.5  # so that both ends of the range clip alike
            yield scales, centered.round().clip(self._low, element.high) if self.format.zero_point else None

    def search(self, weight: Array, importance: Array) -> tuple[Array, Array | None]:
        """The candidates that round to nearest with the least squared error, weighted so by input."""
        groups = weight.reshape([-1, self.width, weight.shape[1]])

        def trial(scales: Array, zeros: Array | None) -> Trial:
            steps = scales[:, None]
            errors = self.levels(groups / steps, None if zeros is None else zeros[:, None]) * steps - groups
            return (importance.reshape([-1, 1, self.width]) @ (errors * errors))[:, 0], [scales, zeros]

        scales, zeros = self.best(starmap(trial, self.candidates(weight)))
        return scales, zeros

    def best(self, trials: Iterator[Trial]) -> list[Array | None]:
        """For each block, its part of the arrays whose loss there is least."""
        xp, (least, kept) = self.xp, next(trials)
        least = self.pooled(least, xp.sum)
        for losses, arrays in trials:
            losses, pairs = self.pooled(losses, xp.sum), zip(arrays, kept, strict=True)
            kept = [None if new is None else xp.where(losses < least, new, old) for new, old in pairs]
            least = xp.minimum(losses, least)
        return kept

    def _ratios(self) -> list[float]:
        """Of a scale to the one that just spans its block."""
        if self.format.scale_dtype == E8M0:  # These reach the powers of two on both sides.
            return [0.75, 1.5]
        if self._elements:  # A float's widest steps are its last, so a larger scale can do better too.
            return np.linspace(0.85, 1.55, 15).tolist()
        return np.linspace(1.06, 0.7 if self.width <= 128 else 0.34, 13).tolist()
