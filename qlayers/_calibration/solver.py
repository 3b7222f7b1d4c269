"""Chooses a matrix's codes and scales for the least error in its outputs, rather than in its weights.

With E the error in the `[K, N]` weight and H the second moments of the inputs, the loss is the trace
of E^T H E. Inputs are rounded one at a time, each making up for the errors before it, as in GPTQ. Then
scales and codes are improved in turn, by steps that never raise the loss.
"""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from qlayers._calibration.grid import Array, Grid
from shared_kernels.formats import E4M3, Format, round_up

_DAMPING = 0.75  # of each input's energy, where there are as many tokens as inputs
_MEAN_SHARE = 0.3  # of the mean energy, which is added to each input's own
_DRIFT_DAMPING = 3  # times as much
_REFINEMENTS = 2
_ROUNDOFF = 1e-4  # covers the error of float32 sums
_PANEL = 32  # Inputs that are swept between two large products.


class Moments(NamedTuple):
    """Sums over the tokens x that reach a layer once the layers before it are quantized."""

    tokens: int
    hessian: Array  # x^T x
    drift: Array  # x^T (float x - x), where float x is what reaches it in the float model
    energies: Array  # the diagonal of x^T x, once outlying tokens are scaled down to the others' size


class Solution(NamedTuple):
    """In float32, and shaped as in the plain layout but for the codes' packing."""

    codes: Array
    scales: Array
    zeros: Array | None
    outer: float


def solve(xp: Any, format: Format, weight: Array, moments: Moments) -> Solution:
    """For a float32 `[K, N]` weight."""
    k, n = weight.shape
    height, width = format.block_shape(n, k)
    damping = damping_of(xp, moments)
    # The weight is first moved so as to undo what it can of the error that its inputs carry.
    weight = weight + xp.linalg.solve(
        moments.hessian + xp.diag(_DRIFT_DAMPING * damping), moments.drift @ weight
    )
    outer = 1.0
    if format.outer_scale:
        outer = float(
            np.float32(max(float(abs(weight).max()) / (E4M3.high * format.element.high), 2.0**-100))
        )

    # Ragged blocks are filled up with zeros, for inputs that nothing depends on.
    whole = round_up(k, width)
    diagonal = _padded(xp, damping[:, None], whole, 1)[:, 0].clip(float(damping.min()), None)
    hessian = _padded(xp, moments.hessian, whole, whole) + xp.diag(diagonal)
    rounding = Rounding(
        Grid(xp, format, (height, width)), _padded(xp, weight / outer, whole, round_up(n, height)), hessian
    )
    for _ in range(_REFINEMENTS):
        rounding.refit_scales()
        rounding.descend()
    scales, zeros = (None if part is None else part.T[::height] for part in (rounding.scales, rounding.zeros))
    return Solution(rounding.codes()[:k, :n].T, scales, zeros, outer)


def damping_of(xp: Any, moments: Moments) -> Array:
    """What is added to H's diagonal. Few tokens show correlations that are not there, or leave H singular."""
    energies = moments.energies + _MEAN_SHARE * moments.energies.mean()
    return energies * (_DAMPING * sqrt(len(energies) / moments.tokens)) + _ROUNDOFF * xp.diag(moments.hessian)


class Rounding:
    """A weight of whole blocks, rounded as in GPTQ."""

    def __init__(self, grid: Grid, weight: Array, hessian: Array) -> None:
        xp, self._grid, self._weight, self._hessian = grid.xp, grid, weight, hessian
        # The busiest inputs go first, while many are left to make up for them. Groups stay in place.
        quietest_first = xp.argsort(xp.diag(hessian))
        self._order = xp.flip(quietest_first, [0])
        self._places = xp.argsort(self._order)
        factor = xp.flip(xp.linalg.cholesky(hessian[quietest_first][:, quietest_first]), [0, 1]).T
        pivots = xp.diag(factor)
        self.scales, self.zeros = grid.search(weight, (pivots * pivots)[self._places])
        self.levels = self._swept(factor, xp.zeros_like(weight))

    def codes(self) -> Array:
        return self.levels if self.zeros is None else self.levels + self._by_input(self.zeros)

    def descend(self) -> None:
        """Gives each code in turn its best value, with all else fixed."""
        self.levels = self._swept(self._hessian[self._order][:, self._order], self._errors()[self._order])

    def refit_scales(self) -> None:
        """Gives each scale in turn its best value, with all else fixed."""
        grid, errors = self._grid, self._errors()
        for group in range(len(self.scales)):
            inputs = slice(group * grid.width, (group + 1) * grid.width)
            levels, hessian = self.levels[inputs], self._hessian[inputs]
            slopes = grid.pooled((levels * (hessian @ errors)).sum(0), grid.xp.sum)
            curvatures = grid.pooled((levels * (hessian[:, inputs] @ levels)).sum(0), grid.xp.sum)
            scales = grid.storable(self.scales[group] + slopes / curvatures.clip(1e-30, None))
            self.scales[group], errors[inputs] = scales, self._weight[inputs] - levels * scales

    def _swept(self, coupling: Array, errors: Array) -> Array:
        """Rounds each input's weights plus what the others' errors ask of them. Arguments are in `_order`."""
        grid, xp = self._grid, self._grid.xp
        own = xp.diag(coupling)
        feedback, weight = (coupling - xp.diag(own)) / own[:, None], self._weight[self._order]
        groups, levels = (self._order // grid.width).tolist(), []
        scales, zeros = (
            list(self.scales),
            [None] * len(self.scales) if self.zeros is None else list(self.zeros),
        )
        for start in range(0, len(weight), _PANEL):
            panel = slice(start, start + _PANEL)
            near, recent = feedback[panel, panel], errors[panel] + 0
            targets = weight[panel] + feedback[panel] @ errors - near @ recent
            rows = zip(weight[panel], targets, near, groups[panel], strict=True)
            for index, (values, target, shares, group) in enumerate(rows):
                levels.append(grid.levels((target + shares @ recent) / scales[group], zeros[group]))
                recent[index] = values - levels[-1] * scales[group]
            errors[panel] = recent
        return xp.stack(levels)[self._places]

    def _errors(self) -> Array:
        return self._weight - self.levels * self._by_input(self.scales)

    def _by_input(self, by_group: Array) -> Array:
        repeated = by_group[:, None] + self._grid.xp.zeros_like(self._weight[: self._grid.width])
        return repeated.reshape(self._weight.shape)


def _padded(xp: Any, matrix: Array, rows: int, columns: int) -> Array:
    """With zeros."""
    while len(matrix) < rows:
        matrix = xp.concatenate([matrix, xp.zeros_like(matrix[: rows - len(matrix)])], 0)
    while matrix.shape[1] < columns:
        matrix = xp.concatenate([matrix, xp.zeros_like(matrix[:, : columns - matrix.shape[1]])], 1)
    return matrix
