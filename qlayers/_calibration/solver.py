"""Chooses a matrix's codes and scales for the least error in its outputs, rather than in its weights.

With E the error in the `[K, N]` weight and H the second moments of the inputs, the loss is the trace
of E^T H E. Inputs are rounded one at a time, each making up for the errors before it, as in GPTQ, and
each group with several scales. Then scales and codes are improved in turn, by steps that never raise
the loss.
"""

from collections.abc import Callable, Sequence
from itertools import repeat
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
_WIDEST_TRIED = 128  # Wider groups take too long to round once for each candidate scale.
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
        # The busiest inputs go first, while many are left to make up for them. A group's stay together.
        energies = xp.diag(hessian).reshape([-1, grid.width])
        groups = xp.argsort(-xp.amax(energies, 1))
        self._order = (groups[:, None] * grid.width + xp.argsort(-energies[groups], 1)).reshape([-1])
        self._places, backwards = xp.argsort(self._order), xp.flip(self._order, [0])
        factor = xp.flip(xp.linalg.cholesky(hessian[backwards][:, backwards]), [0, 1]).T
        if grid.width <= _WIDEST_TRIED:
            self._round_by_trial(factor, xp.argsort(groups))
        else:
            self.scales, self.zeros = grid.search(weight, (xp.diag(factor) ** 2)[self._places])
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

    def _round_by_trial(self, factor: Array, group_places: Array) -> None:
        """Rounds each group in turn with all its candidate scales side by side, and keeps the best."""
        grid, xp, weight = self._grid, self._grid.xp, self._weight[self._order]
        feedback, errors, kept = self._feedback(factor), xp.zeros_like(weight), []
        importance, n = xp.diag(factor) ** 2, weight.shape[1]
        for start in range(0, len(weight), grid.width):
            group = slice(start, start + grid.width)
            targets = weight[group] + feedback[group] @ errors
            candidates = list(grid.candidates(targets))
            scales, zeros = _joined(candidates, lambda parts: xp.concatenate(parts, 1)[0])
            values, targets = (xp.concatenate([one] * len(candidates), 1) for one in (weight[group], targets))
            near, recent = feedback[group, group], xp.zeros_like(values)
            levels = self._rounded(near, values, targets, recent, [(scales, zeros)] * grid.width)
            losses = importance[group][None] @ (targets + near @ recent - levels * scales) ** 2
            cuts = (slice(at, at + n) for at in range(0, len(scales), n))
            trials = zip(cuts, candidates, strict=True)
            best: Array = grid.best((losses[:, cut], [levels[:, cut], *tried]) for cut, tried in trials)
            errors[group] = weight[group] - best[0] * best[1]
            kept.append(best)
        levels, scales, zeros = _joined(kept, xp.concatenate)
        self.levels, self.scales = levels[self._places], scales[group_places]
        self.zeros = None if zeros is None else zeros[group_places]

    def _swept(self, coupling: Array, errors: Array) -> Array:
        """Rounds each input's weights plus what the others' errors ask of them. Arguments are in `_order`."""
        feedback, weight, levels = self._feedback(coupling), self._weight[self._order], []
        by_group = list(zip(self.scales, repeat(None) if self.zeros is None else self.zeros, strict=False))
        steps = [by_group[group] for group in (self._order // self._grid.width).tolist()]
        for start in range(0, len(weight), _PANEL):
            panel = slice(start, start + _PANEL)
            near, recent = feedback[panel, panel], errors[panel] + 0
            targets = weight[panel] + feedback[panel] @ errors - near @ recent
            levels.append(self._rounded(near, weight[panel], targets, recent, steps[panel]))
            errors[panel] = recent
        return self._grid.xp.concatenate(levels, 0)[self._places]

    def _rounded(
        self, near: Array, weight: Array, targets: Array, errors: Array, steps: list[tuple[Array, Array]]
    ) -> Array:
        """The levels of a few inputs, each with a scale and zero point in `steps`. It updates `errors`."""
        levels, rows = [], zip(weight, targets, near, steps, strict=True)
        for index, (values, target, shares, (scales, zeros)) in enumerate(rows):
            levels.append(self._grid.levels((target + shares @ errors) / scales, zeros))
            errors[index] = values - levels[-1] * scales
        return self._grid.xp.stack(levels)

    def _feedback(self, coupling: Array) -> Array:
        """What each input takes on of the others' errors."""
        own = self._grid.xp.diag(coupling)
        return (coupling - self._grid.xp.diag(own)) / own[:, None]

    def _errors(self) -> Array:
        return self._weight - self.levels * self._by_input(self.scales)

    def _by_input(self, by_group: Array) -> Array:
        repeated = by_group[:, None] + self._grid.xp.zeros_like(self._weight[: self._grid.width])
        return repeated.reshape(self._weight.shape)


def _joined(rows: Sequence[Sequence[Array]], join: Callable[[Sequence[Array]], Array]) -> list[Array]:
    """Each column of a table of arrays, or None for a column that is absent."""
    return [None if parts[0] is None else join(parts) for parts in zip(*rows, strict=True)]


def _padded(xp: Any, matrix: Array, rows: int, columns: int) -> Array:
    """With zeros."""
    while len(matrix) < rows:
        matrix = xp.concatenate([matrix, xp.zeros_like(matrix[: rows - len(matrix)])], 0)
    while matrix.shape[1] < columns:
        matrix = xp.concatenate([matrix, xp.zeros_like(matrix[:, : columns - matrix.shape[1]])], 1)
    return matrix
