"""Launches a dense product, planned once for each number of tokens."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Protocol

from shared_kernels.backend import FusedGemm, Scratch
from shared_kernels.cuda.gemm.choice import choose_tiling
from shared_kernels.cuda.gemm.fused import fused_tiling
from shared_kernels.cuda.gemm.kernel import Problem, Tiling, Variant
from shared_kernels.cuda.gemm.mma_stream import quantizing_tokens
from shared_kernels.cuda.prepack import TILE_ROWS, separate
from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.formats import round_up
from shared_kernels.gpu.driver import Axis, Device, matrix_map, tensor_map

_NOTHING_FUSED = 0, 0, 0.0


class Launch(Protocol):
    def __call__(
        self,
        scratch: Scratch,
        weights: int,
        x: int,
        x_stride: int,
        bias: int,
        y: int,
        stream: int,
        scales: int,
        stride: int,
        fused: tuple[int, int, float],
    ) -> None:
        """`scales` and `stride` are as a QuantizedGemm's. `fused` has the residual, the gain and eps."""


class CudaGemm:
    """One prepacked weight. Layers of one shape share their launches."""

    def __init__(self, device: Device, problem: Problem, weights: int) -> None:
        self._device, self._problem = device, problem
        self._weights, self._launches = weights, _launches(device, problem)
        self._separate: Callable[[int], None] | None = partial(separate, device, problem.layout)
        self.variants = partial(_variants, device, problem)

    def borrow_from(self, scratch: Scratch) -> None:
        self._scratch = scratch

    def __call__(
        self,
        x: int,
        tokens: int,
        x_stride: int,
        bias: int,
        y: int,
        stream: int,
        scales: int = 0,
        stride: int = 0,
    ) -> None:
        if self._separate:
            self._separate_once(stream)
        launch = self._launches[tokens]
        launch(self._scratch, self._weights, x, x_stride, bias, y, stream, scales, stride, _NOTHING_FUSED)

    def fused(self, tokens: int, norm: bool, residual: bool) -> FusedGemm | None:
        problem = self._problem._replace(norm=norm, residual=residual)
        if not (tiling := _tiling(self._device, problem, tokens)):
            return None
        launch = partial(plan(self._device, problem, tokens, tiling), self._scratch, self._weights)

        def multiply(
            operands: tuple[int, int, float],
            x: int,
            _: int,
            x_stride: int,
            bias: int,
            y: int,
            stream: int,
            scales: int = 0,
            stride: int = 0,
        ) -> None:
            self._separate_once(stream)
            launch(x, x_stride, bias, y, stream, scales, stride, operands)

        return multiply

    def _separate_once(self, stream: int) -> None:
        """The framework may only just have copied the weights here."""
        if once := self._separate:
            once(stream)
            self._separate = None


def multiply_plain(
    device: Device,
    problem: Problem,
    codes: View,
    weight_scales: int,
    x: int,
    tokens: int,
    x_stride: int,
    bias: int,
    y: int,
    stream: int,
    *scales: int,
) -> None:
    """After its first four arguments, a QuantizedGemm."""
    n, k, stride = problem.n, problem.k, codes.strides[0]
    tiling = choose_tiling(device.chip, problem, _rounded(tokens))
    arguments = codes.pointer, n, k, x, bias, y, x_stride, *scales, tokens, weight_scales, stride
    maps = []
    if tiling.box_rows:
        # As in the prepack, a tile has its even rows before its odd ones.
        pairs, tiles = TILE_ROWS // 2, Axis(n // TILE_ROWS, TILE_ROWS * stride, tiling.box_tiles)
        weights = tensor_map(
            device, codes.pointer, 1, k, Axis(pairs, 2 * stride, pairs), Axis(2, stride, 2), tiles
        )
        maps = [_maps_of_x(device, x, 1, tokens, k, x_stride, tiling.box_rows) + weights]
    tiling.variant(device, problem)()(*tiling.grid(device.chip, problem, tokens), stream, *arguments, *maps)


@lru_cache(maxsize=4096)
def _maps_of_x(
    device: Device, x: int, item_bytes: int, tokens: int, k: int, stride: int, box_rows: int
) -> bytes:
    """For whole tiles, and for the last."""
    boxes = box_rows, (tokens - 1) % box_rows + 1
    return b"".join(matrix_map(device, x, item_bytes, tokens, k, stride, rows) for rows in boxes)


class _Launches(dict[int, Launch]):
    """The launch for each number of tokens, planned when first asked for."""

    def __init__(self, device: Device, problem: Problem) -> None:
        self._device, self._problem = device, problem

    def __missing__(self, tokens: int) -> Launch:
        tiling = choose_tiling(self._device.chip, self._problem, _rounded(tokens))
        launch = self[tokens] = plan(self._device, self._problem, tokens, tiling)
        return launch


_launches = cache(_Launches)


def _rounded(tokens: int) -> int:
    """Tilings are chosen for these counts alone, so that all can be compiled ahead."""
    return 1 << (tokens - 1).bit_length() if tokens <= 16 else round_up(tokens, 16 if tokens <= 1024 else 64)


def _tiling(device: Device, problem: Problem, tokens: int) -> Tiling | None:
    plain = choose_tiling(device.chip, problem._replace(norm=False, residual=False), _rounded(tokens))
    return fused_tiling(device.chip, problem, plain)


@cache
def _variants(device: Device, problem: Problem, most_tokens: int) -> set[Variant]:
    last = quantizing_tokens(device.chip, problem) if problem.quantizes else max(most_tokens, 16)
    counts = {_rounded(tokens) for tokens in range(1, last + 1)}
    problems = problem, problem._replace(norm=True), problem._replace(residual=True)
    tilings = ((_tiling(device, one, tokens), one) for one in problems for tokens in counts)
    return {tiling.variant(device, one) for tiling, one in tilings if tiling}


def plan(device: Device, problem: Problem, tokens: int, tiling: Tiling) -> Launch:
    n, k, limit, kernel = problem.n, problem.k, problem.gate_limit, tiling.variant(device, problem)()
    across, down = tiling.grid(device.chip, problem, tokens)
    item_bytes, box_rows, borrowed = ITEM_BYTES[problem.dtype], tiling.box_rows, tiling.scratch_bytes(across)

    def launch(
        scratch: Scratch,
        weights: int,
        x: int,
        x_stride: int,
        bias: int,
        y: int,
        stream: int,
        scales: int,
        stride: int,
        fused: tuple[int, int, float],
    ) -> None:
        maps = (_maps_of_x(device, x, item_bytes, tokens, k, x_stride, box_rows),) if box_rows else ()
        at = borrowed and scratch.take(borrowed, stream)
        try:
            kernel(
                across, down, stream, weights, n, k, x, bias, y, x_stride, scales, stride, tokens,
                *fused, at, limit, *maps,
            )  # fmt: skip
        finally:
            if borrowed:
                scratch.give_back(at)

    return launch
