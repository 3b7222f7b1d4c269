"""The GEMM kernels under a row mapping: the width of its tiles, and their launch."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import product
from math import ceil, erf, sqrt

from shared_kernels.cuda.gemm import mma_tiles
from shared_kernels.cuda.gemm.choice import choose_tiling
from shared_kernels.cuda.gemm.kernel import Problem, Variant
from shared_kernels.cuda.gemm.pipeline import WIDTHS
from shared_kernels.cuda.gemm.wgmma import takes_wgmma, widest
from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.formats import QuantTensors, ceil_div
from shared_kernels.gpu.driver import Chip, Device, matrix_map
from shared_kernels.gpu.launcher import Kernel
from shared_kernels.mapping import ExpertLoad, Tiles

# Tilings are chosen for these alone, so that all can be compiled ahead.
_CAPACITIES = (*range(1, 64), *(step << shift for shift in range(4, 10) for step in range(4, 8)))


class CudaMappedGemm:
    def __init__(self, device: Device, problem: Problem, experts: tuple[int, int], gate_limit: float) -> None:
        self._device, self._problem, self._gate_limit = device, problem, gate_limit
        self._weights, self._expert_bytes = experts[0], experts[1] - experts[0]
        self._uses: set[tuple[int, bool]] = set()  # the fanout, and whether with factors

    def __call__(
        self,
        x: QuantTensors[View],
        tiles: Tiles,
        fanout: int,
        factors: int,
        biases: tuple[int, int],
        y: int,
        stream: int,
        reused: bool = False,
    ) -> None:
        problem, codes = self._problem, x.codes
        self._uses.add((fanout, bool(factors)))
        kernel, blocks, box_rows = _plan(
            self._device, problem, fanout, bool(factors), tiles.capacity, tiles.width
        )
        scales = (x.scales.pointer, x.scales.strides[1]) if x.scales else (0, 0)
        operands = self._weights, problem.n, problem.k, codes.pointer, biases[0], y, codes.strides[0]
        experts = tiles.slots, tiles.experts, factors, biases[1], self._expert_bytes
        matrix = codes.pointer, ITEM_BYTES[problem.dtype], codes.shape[0], problem.k, codes.strides[0]
        x_map = [matrix_map(self._device, *matrix, box_rows)] if box_rows else []
        kernel(
            *blocks, stream, *operands, *scales, 0, *experts, tiles.width, self._gate_limit, reused, *x_map
        )

    def variants(self, most_tokens: int) -> set[Variant]:
        """For any number of tokens and any routing, in the ways that it has been called."""
        problems = (self._problem._replace(fanout=fanout, factors=factors) for fanout, factors in self._uses)
        return {one for problem in problems for one in _variants(self._device, problem)}


@cache
def _variants(device: Device, problem: Problem) -> set[Variant]:
    sizes = product(_widths(device.chip, problem), _CAPACITIES)
    tilings = {choose_tiling(device.chip, problem, tiles * width, width) for width, tiles in sizes}
    return {tiling.variant(device, problem) for tiling in tilings}


@lru_cache(maxsize=4096)
def _plan(
    device: Device, problem: Problem, fanout: int, factors: bool, capacity: int, width: int
) -> tuple[Kernel, tuple[int, int], int]:
    problem = problem._replace(fanout=fanout, factors=factors)
    about = next((known for known in _CAPACITIES if known >= capacity), _CAPACITIES[-1])
    tiling = choose_tiling(device.chip, problem, about * width, width)
    return (
        tiling.variant(device, problem)(),
        tiling.grid(device.chip, problem, capacity * width),
        tiling.box_rows,
    )


@lru_cache(maxsize=4096)
def tile_width(chip: Chip, problem: Problem, load: ExpertLoad) -> int:
    def cost(width: int) -> float:
        tiles = _expected_tiles(load, width)
        tiling = choose_tiling(chip, problem, tiles * width, width)
        # An expert's tiles run together, so only the first reads its weights from memory.
        return tiling.microseconds(chip, problem, tiles * width, min(tiles, load.experts))

    narrowest = {_expected_tiles(load, width): width for width in reversed(_widths(chip, problem))}
    return min(narrowest.values(), key=cost)


def _widths(chip: Chip, problem: Problem) -> Sequence[int]:
    """They depend on the formats alone, as MoE's two products share their tiles."""
    if not takes_wgmma(chip, problem, WIDTHS[0]):
        # With no warps along K a block has more rows, which may leave no room for the widest tile.
        widths = mma_tiles.WIDTHS[:-1] if problem.invariant else mma_tiles.WIDTHS
        return (16,) if problem.dtype == "float32" else widths
    return [width for width in WIDTHS if width <= widest(problem)]


def _expected_tiles(load: ExpertLoad, width: int) -> int:
    if load.counts:
        return max(sum(ceil_div(count, width) for count in load.counts), 1)
    # The chance that an expert has slots for one more tile. Real routers are less even than chance.
    mean = max(load.slots, 1) / load.experts
    spread = sqrt(2 * (mean + (mean / 8) ** 2))
    further = sum(
        1 - erf((full + 0.5 - mean) / spread) for full in range(width, ceil(2 * mean) + 2 * width, width)
    )
    return max(round(load.experts * (1 - (1 - 1 / load.experts) ** max(load.slots, 1) + further / 2)), 1)
