"""Hopper's wgmma kernels: which problems each takes, and what a step costs it."""

from collections.abc import Iterator
from dataclasses import replace
from math import hypot
from typing import Self

from shared_kernels.cuda.compiler import Program
from shared_kernels.cuda.gemm.kernel import Problem
from shared_kernels.cuda.gemm.mma_stream import streams
from shared_kernels.cuda.gemm.pipeline import Pipeline
from shared_kernels.cuda.prepack import SLAB_ROWS, STEP, TILE_ROWS
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import FLOAT_DTYPES, WHOLE, ceil_div
from shared_kernels.gpu.driver import Chip


def widest(problem: Problem) -> int:
    """Of the tiles that can gather their tokens."""
    if _takes_group_sums(problem):
        return 96 if problem.invariant else 160 if problem.layout.eight_bit else 128
    return 176 if problem.layout.swizzled else 128 if problem.invariant else 256


def takes_wgmma(chip: Chip, problem: Problem, tokens: int) -> bool:
    """No wgmma kernel applies group scales of x to unquantized weights, and TMA needs whole plain tiles."""
    wide_by_groups = problem.layout.step < STEP and problem.x_in_groups
    ragged = problem.plain and problem.n % TILE_ROWS
    return chip.capability == 90 and not (streams(problem, tokens) or wide_by_groups or ragged)


def _takes_group_sums(problem: Problem) -> bool:
    """Weights are rounded with their scales only for plain 16-bit x and results."""
    layout = problem.layout
    inexact = layout.groups and layout.format.scale_dtype in FLOAT_DTYPES
    exact_wanted = problem.x_format or problem.out_dtype == "float32"
    return not layout.swizzled and bool(layout.eight_bit or problem.x_in_groups or (inexact and exact_wanted))


class Wgmma16Bit(Pipeline):
    source, heights = "gemm/sm90/gemm_wgmma_16bit.cu", (*Pipeline.heights, (4, 1), (2, 2))

    @classmethod
    def candidates(cls, chip: Chip, problem: Problem, tokens: int, width: int | None) -> Iterator[Self]:
        if takes_wgmma(chip, problem, tokens) and not (problem.layout.swizzled or _takes_group_sums(problem)):
            yield from super().candidates(chip, problem, tokens, width)

    def _sum_registers(self, problem: Problem) -> tuple[int, int]:
        """Four consumers would take the registers and the cycles that gathering needs."""
        return self.tokens * self.tiles // 2, 0 if problem.mapped and self.consumers == 4 else 128

    def _step_cycles(self, problem: Problem, together: int) -> float:
        """One wgmma waits for the tensor cores, for decoding, or for lack of other warps to run."""
        chains = self.warpgroups * together * (self.tiles if self.tokens <= 32 else 1)
        issue = 20 + 46 / chains**1.33 + self.tokens / 4.4 + _further_decoding(problem)
        return self.rows // SLAB_ROWS * problem.layout.step / 16 * max(self.tokens / 2 + 4, issue)

    def refined(self, chip: Chip, problem: Problem, tokens: int) -> Self:
        """Fetching a wide tile of x once for two blocks saves power, unless it costs a round."""
        narrowest, fewest_rounds = (128, 2) if problem.layout.step < STEP else (256, 4)
        if self.tokens < narrowest or self.consumers == 1 or self.k_parts > 1:
            return self
        pair = replace(self, multicast=2)
        if self.stream_k:
            return pair if pair.blocks(problem, tokens) == self.blocks(problem, tokens) else self
        alone, paired = (ceil_div(one.blocks(problem, tokens), chip.multiprocessors) for one in (self, pair))
        return pair if alone == paired >= fewest_rounds else self

    def program(self, problem: Problem) -> Program:
        few_sums = self.tokens * self.tiles <= 32 and problem.layout.step == STEP
        return super().program(problem).given(BURST=4 if few_sums else 2)


class Wgmma8Bit(Pipeline):
    source = "gemm/sm90/gemm_wgmma_8bit.cu"

    @classmethod
    def candidates(cls, chip: Chip, problem: Problem, tokens: int, width: int | None) -> Iterator[Self]:
        if takes_wgmma(chip, problem, tokens) and problem.layout.swizzled:
            yield from super().candidates(chip, problem, tokens, width)

    def _step_cycles(self, problem: Problem, together: int) -> float:
        """Shared memory is the limit: TMA fills it, wgmma reads it, and so may a scale for each token."""
        scale_reads = problem.x_format and problem.x_format.block[1] == STEP
        reads = self.rows // SLAB_ROWS * (64 + self.tokens * (2 if scale_reads else 1))
        latency = (124 + 1.4 * self.tokens) / (together * self.k_groups)
        return hypot(self.stage_bytes(problem) / 128 + reads, latency)


class WgmmaGroups(Pipeline):
    source, k_groupings = "gemm/sm90/gemm_wgmma_groups.cu", (1,)

    @classmethod
    def candidates(cls, chip: Chip, problem: Problem, tokens: int, width: int | None) -> Iterator[Self]:
        """One warpgroup leaves the tensor cores idle while it adds, unless other blocks fill them.

        So it takes only narrow tiles, and no dense product that would end in a sparse round.
        """
        if takes_wgmma(chip, problem, tokens) and _takes_group_sums(problem):
            for tiling in super().candidates(chip, problem, tokens, width):
                at_once = tiling.blocks(problem, tokens) <= chip.multiprocessors * tiling.resident
                if tiling.consumers > 1 or (tiling.tokens <= 64 and (at_once or problem.mapped)):
                    yield tiling

    def _sum_registers(self, problem: Problem) -> tuple[int, int]:
        """Fragments of 16 bits take more."""
        return self.tokens + 32 * (not problem.layout.eight_bit), 192

    def _step_cycles(self, problem: Problem, together: int) -> float:
        """A slab waits for the tensor cores, or for decoding and for adding its fresh sums."""
        slab = max(2.8 * self.tokens + 64, 1.9 * self.tokens + 210)
        alone = (380 + 1.2 * self.tokens) / together
        return ITEM_BYTES[problem.dtype] * max(self.rows // SLAB_ROWS * slab, alone)


class WgmmaTokensA(Pipeline):
    source, tokens_a, store_rows = "gemm/sm90/gemm_wgmma_tokens_a.cu", True, 8

    @classmethod
    def candidates(cls, chip: Chip, problem: Problem, tokens: int, width: int | None) -> Iterator[Self]:
        """128 rows of the prepack must have one scale in a step, or one for each half of a gate."""
        format = problem.layout.format
        blocks = format.block == (STEP, STEP) and not (problem.layout.gated and problem.n % STEP)
        fp8 = takes_wgmma(chip, problem, tokens) and problem.layout.swizzled and problem.operand == "e4m3"
        barred = problem.layout.gated and not (problem.gate or problem.mapped)  # It stores no halves apart.
        if fp8 and width in (None, 128) and (format.block[1] == WHOLE or blocks) and not barred:
            # A multicast pair shares weights, so it needs tiles of tokens that pair up, and of one expert.
            multicast = 1 if problem.mapped or ceil_div(tokens, 128) % 2 else 2
            low, tall = (cls(128, 2, tiles, 0, multicast=multicast) for tiles in (1, 2))
            tilings = [low, tall, replace(tall, short_tail=True)]
            if problem.has_scratch and not problem.invariant:
                tilings += [replace(one, stream_k=True) for one in (low, tall)]
            for tiling in tilings:
                yield replace(tiling, stages=tiling.stages_in(problem, chip.shared_bytes))

    def _step_cycles(self, problem: Problem, together: int) -> float:
        """The tensor cores are the limit, but a small tile does not keep them as full."""
        return self.rows // SLAB_ROWS * (258 if self.tiles == 2 else 288)


def _further_decoding(problem: Problem) -> int:
    """About how many more instructions a fragment takes than one of symmetric INT4 in bf16."""
    format, grouped, bf16 = problem.layout.format, problem.layout.groups > 0, problem.dtype == "bfloat16"
    if format.element.bits > 8:
        return 0
    if format.element.is_integer:
        return 4 if grouped and (format.zero_point or not bf16) else 0
    return (1 if format.element.bits == 4 and bf16 else 9) + 4 * grouped
