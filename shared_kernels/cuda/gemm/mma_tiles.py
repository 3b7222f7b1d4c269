"""The mma.sync kernel for more than a few tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from shared_kernels.cuda.compiler import Program
from shared_kernels.cuda.gemm.kernel import Problem, Tiling, mma_instruction
from shared_kernels.cuda.gemm.mma_stream import streams
from shared_kernels.cuda.gemm.wgmma import takes_wgmma
from shared_kernels.cuda.prepack import SLAB_ROWS, TILE_ROWS
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import ceil_div, round_up
from shared_kernels.gpu.driver import Chip

WIDTHS = 8, 16, 32, 64, 128
# A warp's tiles, the warps down a block's rows, and those along K.
_SHAPES = (
    *((tiles, 1, k_warps) for tiles in (1, 2, 3) for k_warps in (4, 8)),
    *((tiles, 2, k_warps) for tiles in (2, 3) for k_warps in (2, 4)),
    *((tiles, 4, 1) for tiles in (2, 4)),
)
_BAND_ROWS = 2048
# The costs of having few warps, of a barrier and of adding the warps' sums. No one fit serves both regimes.
_STREAMING, _COMPUTING = (24, 105, 0.53), (32, 200, 0.2)


@dataclass(frozen=True)
class MmaTiles(Tiling):
    source = "gemm/gemm_mma_tiles.cu"
    tiles: int
    row_warps: int
    k_warps: int
    steps: int
    stages: int
    resident: int = 1

    @classmethod
    def candidates(cls, chip: Chip, problem: Problem, tokens: int, width: int | None) -> Iterator[Self]:
        if streams(problem, tokens) or takes_wgmma(chip, problem, tokens):
            return
        yield from cls.fitting(chip, problem, [width] if width else WIDTHS)

    @classmethod
    def fitting(cls, chip: Chip, problem: Problem, widths: Sequence[int]) -> Iterator[Self]:
        step_slices = problem.layout.step * ITEM_BYTES[problem.dtype] // 128
        shapes = [shape for shape in _SHAPES if shape[2] == 1 or not problem.invariant]
        for across, (tiles, row_warps, k_warps), resident in product(widths, shapes, (1, 2, 3)):
            tiling = cls(across, tiles, row_warps, k_warps, ceil_div(k_warps, step_slices), 0, resident)
            budget, registers = chip.shared_bytes_each(resident), across * tiles // 2 + 20 * tiles + 56
            # With fresh sums of integers this one spills, and has too few warps to hide that.
            spills = (across, tiles, tiling.threads) == (64, 3, 128) and _scales_integer_sums(problem)
            if registers <= min(65536 // (tiling.threads * resident), 264) and not spills:
                tiling = replace(tiling, stages=min(budget // tiling._stage_bytes(problem), 8))
                if tiling.stages >= 2 and tiling.shared_bytes(problem) <= budget:
                    yield tiling

    def microseconds(self, chip: Chip, problem: Problem, tokens: int, experts: int = 1) -> float:
        blocks = ceil_div(problem.n, self.rows) * ceil_div(tokens, self.tokens)
        rounds = ceil_div(blocks, chip.multiprocessors)
        together = min(rounds, self.resident)  # These hide each other's waits.
        fragments = self.rows * self.steps * problem.layout.step * ITEM_BYTES[problem.dtype] / 512
        per_token = 620 / chip.mma_flops + 0.02 / self.tiles + 0.047 * problem.x_in_groups
        few_warps, barrier, adding = _STREAMING if tokens <= 16 or problem.mapped else _COMPUTING
        issue = fragments * (2.5 + self.tokens * per_token) * (1 + few_warps / (self.threads * together))
        stage = issue + self._stage_bytes(problem) / 146 + barrier / together
        latency = 890 / ((self.stages - 1) * together)
        loop = ceil_div(problem.steps, self.steps) * (stage**3 + latency**3) ** (1 / 3)
        compute = rounds * (loop + adding * self.rows * self.tokens * self.k_warps / together)
        memory = 1.3 * experts * problem.layout.size(problem.n, problem.k) / chip.memory_bytes
        return (compute**4 + memory**4) ** 0.25 / 1755

    def grid(self, chip: Chip, problem: Problem, tokens: int) -> tuple[int, int]:
        down = ceil_div(problem.n, self.rows)
        bands = ceil_div(down, _BAND_ROWS // self.rows)
        return ceil_div(tokens, self.tokens) * ceil_div(down, bands), bands

    def shared_bytes(self, problem: Problem) -> int:
        partial_sums = (self.k_warps - 1) * self.rows * self.tokens * 4
        return max(self.stages * self._stage_bytes(problem), partial_sums)

    def _stage_bytes(self, problem: Problem) -> int:
        layout = problem.layout
        weights = self.rows * (layout.record_bytes // SLAB_ROWS + (not layout.groups))
        x_scales = 4 * self.tokens if problem.x_in_groups else 8
        x = self.tokens * layout.step * ITEM_BYTES[problem.dtype] + x_scales
        return round_up(self.steps * (weights + x), 128)

    @property
    def rows(self) -> int:
        return self.tiles * self.row_warps * TILE_ROWS

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.k_warps

    def program(self, problem: Problem) -> Program:
        return super().program(problem).given(MMA=mma_instruction(problem.operand))


def _scales_integer_sums(problem: Problem) -> bool:
    """On the 16-bit tensor cores. Only symmetric integers for plain bf16 x are scaled ahead of them."""
    format, sixteen_bit = problem.layout.format, ITEM_BYTES[problem.dtype] == 2
    ahead = problem.dtype == "bfloat16" and not (format.zero_point or problem.x_format)
    return sixteen_bit and format.element.is_integer and problem.layout.groups > 0 and not ahead
