"""What a record keeps of a tensor, and how far apart two tensors are by that."""

from math import gcd, inf, prod
from typing import NamedTuple, Self

import numpy as np

_PROBES = 4  # random combinations in a weight's sketch
_BAND = 1 << 22  # elements that are widened at a time


class Excerpt(NamedTuple):
    """Some rows of a tensor, seen as a matrix whose width is its last axis. Which ones depends only on
    how many there are and how many are kept, and fewer are always among more. So any two share rows.
    """

    shape: tuple[int, ...]
    dtype: str
    values: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        matrix = array.reshape(prod(array.shape[:-1]), array.shape[-1] if array.ndim else 1)
        # safetensors cannot hand FP8 to NumPy, and float16 holds it exactly.
        values = matrix.astype(np.float16) if "float8" in array.dtype.name else matrix
        return cls(array.shape, array.dtype.name, values)

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def is_whole(self) -> bool:
        return len(self.values) == self.rows

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def thinned(self, most: int) -> Self:
        if most >= len(self.values):
            return self
        places = np.searchsorted(_kept(self.rows, len(self.values)), _kept(self.rows, most))
        return self._replace(values=self.values[places])

    def columns(self, chosen: np.ndarray) -> Self:
        return self._replace(shape=(*self.shape[:-1], len(chosen)), values=self.values[:, chosen])


def _kept(rows: int, count: int) -> np.ndarray:
    """The last row, then steps of the golden ratio, which spread evenly at every count."""
    step = next(step for step in range(int(rows * 0.618), rows + 1) if gcd(step, rows) == 1)
    return np.sort((np.arange(count) * step - 1) % rows)


class Sketch(NamedTuple):
    """The norm and a few fixed random combinations of each entry along a weight's first axis. Any change
    shows in them, they are about as far apart as the weights, and a fused layer's are those of its parts.
    """

    shape: tuple[int, ...]
    dtype: str
    values: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray, dtype: str) -> Self:
        array = np.atleast_1d(array)
        if array.ndim == 1:
            return cls(array.shape, dtype, array.astype(np.float32)[:, None])
        probes = [_probe(axis, size) for axis, size in enumerate(array.shape[1:])]
        bands = []
        for top in range(0, len(array), step := max(_BAND // array[0].size, 1)):
            wide = array[top : top + step].astype(np.float64)
            band = wide @ probes[-1]
            for probe in probes[-2::-1]:
                band = (band * probe).sum(-2)
            bands.append(np.column_stack([band, np.linalg.norm(wide.reshape(len(wide), -1), axis=1)]))
        return cls(array.shape, dtype, np.concatenate(bands).astype(np.float32))

    def rows(self, chosen: np.ndarray) -> Self:
        return self._replace(shape=(len(chosen), *self.shape[1:]), values=self.values[chosen])


def _probe(axis: int, size: int) -> np.ndarray:
    """NumPy promises that this generator's numbers never change, which old records depend on."""
    return np.random.RandomState(axis).uniform(-1, 1, (size, _PROBES))


def shared_rows(a: Excerpt, b: Excerpt) -> tuple[np.ndarray, np.ndarray] | None:
    """None if the shapes differ by more than how their axes are grouped."""
    if (a.rows, a.width) == (b.rows, b.width):
        count = min(len(a.values), len(b.values))
        return a.thinned(count).values, b.thinned(count).values
    if a.is_whole and b.is_whole and a.values.size == b.values.size:
        return a.values, b.values.reshape(a.values.shape)
    return None


def distance(a: np.ndarray, b: np.ndarray) -> float:
    """The largest relative error of a row. It is infinite if a NaN or an infinity is not in both.

    A row counts as no smaller than the median one, since small rows are mostly rounding. Rows are not
    pooled, since one token of a language model can outweigh all the others.
    """
    if not a.size:
        return 0.0
    a, b = a.astype(np.float64), b.astype(np.float64)
    odd = ~(np.isfinite(a) & np.isfinite(b))
    if not np.array_equal(a[odd], b[odd], equal_nan=True):
        return inf
    a[odd] = b[odd] = 0
    sizes = _floored(np.maximum(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1)))
    return float((np.linalg.norm(a - b, axis=1) / sizes).max())


def shrinkage(before: np.ndarray, after: np.ndarray) -> float:
    """The most times that a row became smaller, with sizes as in `distance`."""
    if not before.size or not (np.isfinite(before).all() and np.isfinite(after).all()):
        return inf
    old, new = (_floored(np.linalg.norm(rows.astype(np.float64), axis=1)) for rows in (before, after))
    with np.errstate(over="ignore"):
        return float((old / new).max())


def _floored(sizes: np.ndarray) -> np.ndarray:
    return np.maximum(sizes, max(float(np.median(sizes)), np.finfo(np.float64).tiny))
