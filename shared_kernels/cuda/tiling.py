"""Chooses a kernel and its tile sizes for a problem."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from shared_kernels.cuda.prepack import (
    SLAB_ROWS,
    STEP,
    TILE_ROWS,
    groups_per_step,
    packed_bytes,
    record_bytes,
)
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import Format, ceil_div, round_up
from shared_kernels.gpu.driver import Chip


class MmaTiling(NamedTuple):
    """The compile-time constants of gemm_mma.cu."""

    tokens: int
    tiles: int
    warps: int
    depth: int
    resident: int

    @property
    def rows(self) -> int:
        return self.tiles * TILE_ROWS

    @property
    def threads(self) -> int:
        return self.warps * 32

    def shared_bytes(self, format: Format, dtype: str) -> int:
        group_bytes = max(groups_per_step(format), 1) * (ITEM_BYTES[format.scale_dtype] + 1)
        stage = self.rows * (STEP * format.element.bits // 8 + group_bytes)
        stage += self.tokens * (STEP + 8) * ITEM_BYTES[dtype]
        return self.warps * (self.depth * stage + round_up(self.tokens * (self.rows + 2) * 4, 16))


class WgmmaTiling(NamedTuple):
    """The compile-time constants of gemm_wgmma.cu."""

    tokens: int
    consumers: int
    tiles: int
    stages: int
    batch: int
    split: int
    resident: int

    @property
    def rows(self) -> int:
        return self.consumers * self.tiles * SLAB_ROWS

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * 128

    def stage_bytes(self, format: Format) -> int:
        return self.tokens * STEP * 2 + self.rows // SLAB_ROWS * record_bytes(format)

    def shared_bytes(self, format: Format, dtype: str) -> int:
        partial_sums = self.rows * self.tokens * 4 if self.split > 1 else 0
        return max(self.stages * self.stage_bytes(format), partial_sums) + self.stages * 16


Tiling = MmaTiling | WgmmaTiling


def choose_tiling(chip: Chip, format: Format, n: int, k: int, dtype: str, tokens: int) -> Tiling:
    if tokens <= 4 or dtype == "float32" or chip.capability != 90:
        return _mma_tiling(chip, format, n, k, dtype, tokens)
    return _wgmma_tiling(chip, format, n, k, round_up(tokens, 16))


def _mma_tiling(chip: Chip, format: Format, n: int, k: int, dtype: str, tokens: int) -> MmaTiling:
    """The tallest tile that leaves no SM with much more than its share, and the most warps that fit."""
    width = next((w for w in (2, 4, 8, 16) if tokens <= w), 16 if dtype == "float32" else 32)

    def cost(tiles: int) -> float:
        rounds = ceil_div(ceil_div(n, tiles * TILE_ROWS) * ceil_div(tokens, width), chip.multiprocessors)
        return rounds * (tiles + 0.4 + width / 8)

    tiles = min((1, 2, 4), key=cost)
    most_warps = 16 if width <= 8 else 4
    fitting = (
        tiling
        for warps in (16, 8, 4, 2)
        for depth in (3, 2)
        if warps <= min(most_warps, max(4, 2 * ceil_div(k, STEP) - 1))
        # With two steps a warp, a ring of two keeps x in place.
        and (depth == 2 or ceil_div(k, STEP) > 2 * warps)
        and (tiling := MmaTiling(width, tiles, warps, depth, 1)).shared_bytes(format, dtype)
        <= chip.shared_bytes
    )
    return next(fitting)


@cache
def _wgmma_tiling(chip: Chip, format: Format, n: int, k: int, tokens: int) -> WgmmaTiling:
    candidates = _wgmma_candidates(chip, format, n, k, tokens)
    return min(candidates, key=lambda tiling: _microseconds(chip, format, n, k, tokens, tiling))


def _wgmma_candidates(chip: Chip, format: Format, n: int, k: int, tokens: int) -> Iterator[WgmmaTiling]:
    for width in (16, 32, 48, 64, 96, 128, 192, 256):
        for consumers, tiles in ((1, 1), (2, 1), (3, 1), (2, 2)):
            sums = width * tiles // 2  # accumulator registers
            if sums > (96 if consumers == 3 else 128):
                continue
            for split in (1, 2, 3, 4, 8):
                tiling = WgmmaTiling(width, consumers, tiles, 0, 4 if sums <= 16 else 2, split, 1)
                blocks = ceil_div(n, tiling.rows) * ceil_div(tokens, width) * split
                # Only when needed: blocks that can share an SM do so even while others stand empty.
                room = 1 if sums > 32 or consumers * tiles > 2 else 4 - consumers
                resident = min(room, ceil_div(blocks, _usable(chip, split)))
                budget = (chip.shared_bytes + 1024) // resident - 1024
                stages = min(budget // (tiling.stage_bytes(format) + 16), 16)
                tiling = tiling._replace(stages=stages, resident=resident)
                if (
                    stages >= 2
                    and 2 * (split - 1) <= ceil_div(k, STEP)
                    and tiling.shared_bytes(format, "") <= budget
                ):
                    yield tiling


def _usable(chip: Chip, split: int) -> int:
    """A cluster stays within a group of 16 or 18 SMs, which strands some unless its size is 1 or 2."""
    return chip.multiprocessors if split <= 2 else chip.multiprocessors * 10 // 11


def _microseconds(chip: Chip, format: Format, n: int, k: int, tokens: int, tiling: WgmmaTiling) -> float:
    """A rough model with constants measured on an H100. Only the order that it gives matters."""
    blocks = ceil_div(n, tiling.rows) * ceil_div(tokens, tiling.tokens) * tiling.split
    rounds = ceil_div(blocks, _usable(chip, tiling.split))
    steps = ceil_div(ceil_div(k, STEP), tiling.split)

    # One wgmma waits for the tensor cores, for decoding, or for lack of other warps to run.
    warpgroups = tiling.consumers * tiling.resident
    wgmma_cycles = max(tiling.tokens / 2 + 1, 20 + 26 / warpgroups**1.3 + tiling.tokens / 4.5)
    step_cycles = max(tiling.rows // SLAB_ROWS * 8 * wgmma_cycles, tiling.stage_bytes(format) / 42)
    step_cycles *= 1.1 if tiling.stages == 2 else 1
    compute = rounds * steps * step_cycles / 1755
    memory = packed_bytes(format, n, k) / 3.0e6

    outputs = tiling.rows * tiling.tokens
    if tiling.split == 1:
        overhead = 2.5 + rounds * outputs / 20_000
    else:
        restarts = ceil_div(rounds, tiling.resident)
        overhead = restarts * (2.6 + 0.15 * tiling.split) + rounds * outputs / 7_000
    return (compute**4 + memory**4) ** 0.25 + overhead
