"""Chooses a kernel and its tile sizes for a problem."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from shared_kernels.cuda.prepack import SLAB_ROWS, STEP, TILE_ROWS, Layout
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import Format, ceil_div, round_up
from shared_kernels.gpu.driver import Chip

_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block


class Problem(NamedTuple):
    layout: Layout
    n: int
    k: int
    dtype: str  # of x
    out_dtype: str
    x_format: Format | None = None  # if x is quantized

    @property
    def steps(self) -> int:
        return ceil_div(self.k, STEP)


class MmaTiling(NamedTuple):
    """The compile-time constants of gemm_mma.cu."""

    tokens: int
    tiles: int
    warps: int
    depth: int

    @property
    def rows(self) -> int:
        return self.tiles * TILE_ROWS

    @property
    def threads(self) -> int:
        return self.warps * 32

    def shared_bytes(self, problem: Problem) -> int:
        layout = problem.layout
        group_bytes = max(layout.groups, 1) * (layout.scale_bytes + 1)
        stage = self.rows * (STEP * layout.format.element.bits // 8 + group_bytes)
        stage += self.tokens * (STEP + 8) * ITEM_BYTES[problem.dtype]
        return self.warps * (self.depth * stage + round_up(self.tokens * (self.rows + 2) * 4, 16))


class WgmmaTiling(NamedTuple):
    """The compile-time constants of pipeline.cuh."""

    tokens: int
    consumers: int
    tiles: int
    stages: int
    batch: int
    split: int
    resident: int
    tokens_left: bool = False  # for gemm_block_fp8.cu

    @property
    def rows(self) -> int:
        return self.consumers * self.tiles * SLAB_ROWS

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * 128

    def blocks(self, problem: Problem, tokens: int) -> int:
        return ceil_div(problem.n, self.rows) * ceil_div(tokens, self.tokens) * self.split

    def stage_bytes(self, problem: Problem) -> int:
        x = self.tokens * (STEP * ITEM_BYTES[problem.dtype] + (4 if problem.x_format else 0))
        return x + self.rows // SLAB_ROWS * (problem.layout.record_bytes + 16) + 32  # with its barriers

    def shared_bytes(self, problem: Problem) -> int:
        partial_sums = self.rows * self.tokens * 4 + self.stages * 16 if self.split > 1 else 0
        return max(self.stages * self.stage_bytes(problem), partial_sums)


Tiling = MmaTiling | WgmmaTiling


def choose_tiling(chip: Chip, problem: Problem, tokens: int) -> Tiling:
    if not problem.x_format and (tokens <= 4 or problem.dtype == "float32" or chip.capability != 90):
        return _mma_tiling(chip, problem, tokens)
    return _wgmma_tiling(chip, problem, round_up(tokens, 16))


def _mma_tiling(chip: Chip, problem: Problem, tokens: int) -> MmaTiling:
    """The tallest tile that leaves no SM with much more than its share, and the most warps that fit."""
    width = next((w for w in (2, 4, 8, 16) if tokens <= w), 16 if problem.dtype == "float32" else 32)
    tallest = 2 if problem.layout.format.element.bits > 4 and width <= 8 else 4  # leaves room for 16 warps

    def cost(tiles: int) -> float:
        blocks = ceil_div(problem.n, tiles * TILE_ROWS) * ceil_div(tokens, width)
        return ceil_div(blocks, chip.multiprocessors) * (tiles + 0.4 + width / 8)

    tiles = min((tiles for tiles in (1, 2, 4) if tiles <= tallest), key=cost)
    most_warps = min(16 if width <= 8 else 4, max(4, 2 * problem.steps - 1))
    tilings = (
        MmaTiling(width, tiles, warps, depth)
        for warps, depth in product((16, 8, 4, 2), (3, 2))
        # With two steps a warp, a ring of two keeps x in place.
        if warps <= most_warps and (depth == 2 or problem.steps > 2 * warps)
    )
    return next(tiling for tiling in tilings if tiling.shared_bytes(problem) <= chip.shared_bytes)


@cache
def _wgmma_tiling(chip: Chip, problem: Problem, tokens: int) -> WgmmaTiling:
    candidates = _wgmma_candidates(chip, problem, tokens)
    return min(candidates, key=lambda tiling: _microseconds(chip, problem, tokens, tiling))


def _wgmma_candidates(chip: Chip, problem: Problem, tokens: int) -> Iterator[WgmmaTiling]:
    widths, heights = (16, 32, 48, 64, 96, 128, 160, 192, 256), ((1, 1), (2, 1), (3, 1), (2, 2))
    for width, (consumers, tiles), split in product(widths, heights, (1, 2, 3, 4, 8)):
        # Registers of sums. Quantized x takes two sets, but no decoded fragments.
        sums, most = (width, 192) if problem.x_format else (width * tiles // 2, 128)
        if (
            sums > (96 if consumers == 3 else most)
            or (problem.x_format and tiles > 1)
            or 2 * (split - 1) > problem.steps
        ):
            continue
        tiling = WgmmaTiling(width, consumers, tiles, 0, 4 if sums <= 16 else 2, split, 1)
        # Only when needed: blocks that can share an SM do so even while others stand empty.
        room = 1 if sums > 32 or consumers * tiles > 2 else 4 - consumers
        resident = min(room, ceil_div(tiling.blocks(problem, tokens), _usable(chip, split)))
        budget = (chip.shared_bytes + _RESERVED_SHARED_BYTES) // resident - _RESERVED_SHARED_BYTES
        tiling = tiling._replace(stages=min(budget // tiling.stage_bytes(problem), 16), resident=resident)
        if tiling.stages >= 2 and tiling.shared_bytes(problem) <= budget:
            yield tiling
    if problem.x_format and problem.x_format.block[1] == STEP and problem.layout.format.block == (STEP, STEP):
        for tiles in (1, 2):
            tiling = WgmmaTiling(128, 2, tiles, 0, 2, 1, 1, tokens_left=True)
            yield tiling._replace(stages=chip.shared_bytes // tiling.stage_bytes(problem))


def _usable(chip: Chip, split: int) -> int:
    """A cluster stays within a group of 16 or 18 SMs, which strands some unless its size is 1 or 2."""
    if split <= 2:
        return chip.multiprocessors
    return chip.multiprocessors * 10 // 11 - (split if split % 2 else 0)


def _microseconds(chip: Chip, problem: Problem, tokens: int, tiling: WgmmaTiling) -> float:
    """A rough model with constants measured on Hopper. Only the order that it gives matters."""
    rounds = ceil_div(tiling.blocks(problem, tokens), _usable(chip, tiling.split))
    slabs, width = tiling.rows // SLAB_ROWS, tiling.tokens
    if problem.x_format:
        # Shared memory is the limit: TMA fills it, wgmma reads it, and so may a scale for each token.
        scale_reads = problem.x_format.block[1] == STEP and not tiling.tokens_left
        traffic = tiling.stage_bytes(problem) / 128 + slabs * (64 + width * (2 if scale_reads else 1))
        cycles = max(1.1 * traffic, (330 + 3 * width) / tiling.resident)
    else:
        # One wgmma waits for the tensor cores, for decoding, or for lack of other warps to run.
        warpgroups = tiling.consumers * tiling.resident
        cycles = slabs * 8 * max(width / 2 + 1, 20 + 26 / warpgroups**1.3 + width / 4.5)
    cycles = max(cycles, tiling.stage_bytes(problem) / 44) * (1.1 if tiling.stages == 2 else 1)
    cycles *= 1.1 if width < min(tokens, 64) else 1  # each narrow tile fetches the weights again
    compute = rounds * ceil_div(problem.steps, tiling.split) * cycles / 1755
    memory = problem.layout.size(problem.n, problem.k) / 3.0e6

    outputs = tiling.rows * width
    if tiling.split == 1:
        overhead = 2.5 + rounds * outputs / 20_000
    else:
        restarts = ceil_div(rounds, tiling.resident)
        overhead = restarts * (2.6 + 0.15 * tiling.split) + rounds * outputs / 7_000
    return (compute**4 + memory**4) ** 0.25 + overhead
