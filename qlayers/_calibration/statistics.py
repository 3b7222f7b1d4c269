"""What a layer's inputs say about which errors matter, and the tensors that the solver makes of that."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from qlayers._calibration.grid import Array
from qlayers._calibration.solver import Moments, Solution
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device, Framework, Tensor
from qlayers._packing.fields import pack_fields
from shared_kernels.formats import E8M0, Format, QuantTensors

# A few tokens, which attention uses as sinks, can have a million times the energy of the median one. They
# must stay accurate, but at their full weight they would take the precision of all the others.
_HEAVIEST, _ORDINARY = 1e4, 4.0
# No power of two can be fitted to a block's largest weight, so keeping sinks accurate costs far more.
_HEAVIEST_WITH_E8M0 = 1e2
_LARGEST_INPUT = 1e12  # whose squares can still be summed in float32
_FEWEST_TOKENS = 16


class Pair(NamedTuple):
    """The same tokens in the quantized model and in the float one, which may have routed others here."""

    x: Array
    exact: Array | None

    def map(self, change: Callable[[Array], Array]) -> "Pair":
        return Pair(change(self.x), None if self.exact is None else change(self.exact))


def suffice(tokens: int, inputs: int) -> bool:
    """With fewer tokens, the solver would mostly fit their accidents."""
    return tokens >= max(_FEWEST_TOKENS, inputs // 8)


def heaviest_token(format: Format) -> float:
    """The most that a token may count for, in median tokens."""
    return _HEAVIEST_WITH_E8M0 if format.scale_dtype == E8M0 else _HEAVIEST


class Arrays:
    """Where the solver computes: on the CPU in NumPy, whose small ops cost least, else in the framework."""

    def __init__(self, framework: Framework, device: Device) -> None:
        self._framework, self._device = framework, device
        self.xp: Any = np if device.platform == "cpu" else framework.library

    def rows(self, tensor: Tensor) -> Array:
        """A float32 copy, as a matrix of its last axis."""
        values = self._framework.copy(tensor, self._device, "float32")
        return (np.from_dlpack(values) if self.xp is np else values).reshape([-1, tensor.shape[-1]])

    def pair(self, x: Tensor, exact: Tensor | None) -> Pair:
        is_aligned = exact is not None and exact.shape == x.shape
        return Pair(self.rows(x), self.rows(exact) if is_aligned else None)

    def select(self, pair: Pair, chosen: Array) -> Pair:
        chosen = chosen if self.xp is np else self.tensor(chosen)
        return pair if chosen.all() else pair.map(lambda rows: rows[chosen])

    def live(self, pair: Pair, name: str) -> tuple[Pair, float]:
        """Without the tokens that are all zeros, which tell nothing. And the largest magnitude."""
        if not len(pair.x):
            return pair, 0.0
        peaks = self.xp.maximum(self.xp.amax(pair.x, 1), -self.xp.amin(pair.x, 1))
        if not (abs(pair.x.sum()) < np.inf and (largest := float(peaks.max())) < _LARGEST_INPUT):
            raise ValueError(f"the calibration batches give {name} an input with NaN, inf or a huge value")
        return self.select(pair, peaks > 1 / _LARGEST_INPUT), largest

    def moments(self, pairs: Iterable[Pair], heaviest: float) -> Moments:
        """Of live tokens."""
        tokens = 0
        hessian: Array = 0
        drift = energies = hessian
        for x, exact in (pair for pair in pairs if len(pair.x)):
            squares = x * x
            sizes = squares.sum(1)
            excess = (sizes / self.xp.median(sizes)).clip(1, None)
            energies = energies + (_ORDINARY / excess).clip(None, 1) @ squares
            damper = ((heaviest / excess).clip(None, 1) ** 0.5)[:, None]
            weighted = x * damper
            hessian, tokens = hessian + weighted.T @ weighted, tokens + len(x)
            drift = drift + (
                0 * hessian if exact is None else weighted.T @ self._gap(x, exact, sizes, damper)
            )
        return Moments(tokens, hessian, drift, energies)

    def _gap(self, x: Array, exact: Array, sizes: Array, damper: Array) -> Array:
        """Where a router chose otherwise in the float model, rows are different tokens, and tell nothing."""
        gap = exact - x
        is_near = (gap * gap).sum(1) < 0.5 * sizes
        return self.xp.where(is_near[:, None], gap * damper, self.xp.zeros_like(damper))

    def tensor(self, array: Array) -> Tensor:
        return to_tensor(self._framework, array, self._device) if isinstance(array, np.ndarray) else array

    def plain(self, format: Format, solution: Solution) -> QuantTensors[Tensor]:
        """Every cast here is exact."""
        element, codes, scales = format.element, self._host(solution.codes), self._host(solution.scales)
        fields = (
            (codes + element.offset).astype(np.int8) if element.is_integer else codes.astype(element.name)
        )
        scales = scales.astype(format.scale_dtype)
        return QuantTensors(
            pack_fields(fields.view(np.uint8), element.bits).view(element.storage),
            scales.view(np.uint8) if format.scale_dtype == E8M0 else scales,
            self._host(solution.zeros).astype(np.int8) if format.zero_point else None,
            np.array([solution.outer], np.float32) if format.outer_scale else None,
        ).map(self.tensor)

    def _host(self, array: Array) -> np.ndarray:
        return np.ascontiguousarray(array) if self.xp is np else to_array(self._framework, array)
