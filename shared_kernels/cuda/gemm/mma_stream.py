"""The mma.sync kernel that streams weights past few tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Self

from shared_kernels.cuda.compiler import CUDA_TYPES, Program
from shared_kernels.cuda.gemm.kernel import Problem, Tiling, mma_instruction
from shared_kernels.cuda.prepack import TILE_ROWS
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import ceil_div, round_up
from shared_kernels.gpu.driver import Chip

FEW_TOKENS = 4
_WIDTHS = 1, 2, 4, 8
_MOST_KEPT = 3072  # The items of x and the gain that a warp's registers hold without spilling.
# Every block quantizes all of x. With more steps for a warp, by tokens, a launch of its own is faster.
_MOST_QUANTIZED = {1: 8, 2: 2}


def streams(problem: Problem, tokens: int) -> bool:
    """No other kernel takes float32, or quantizes. Bytes that come as codes are faster on the others."""
    few = tokens <= FEW_TOKENS and not (problem.layout.swizzled or problem.invariant)
    return few or problem.quantizes or problem.dtype == "float32"


def has_prologue(dtype: str, k: int) -> bool:
    """It takes 16-bit floats, eight at a time."""
    return ITEM_BYTES[dtype] == 2 and k % 8 == 0


@cache
def quantizing_tokens(chip: Chip, problem: Problem) -> int:
    """Up to how many tokens the prologue can be the quantizer."""
    plain_scales = problem.x_format and problem.x_format.scale_dtype == "float32"
    if problem.invariant or not (plain_scales and has_prologue(problem.floats, problem.k)):
        return 0
    served = [tokens for tokens in _MOST_QUANTIZED if any(MmaStream.candidates(chip, problem, tokens, None))]
    return max(served, default=0)


@dataclass(frozen=True)
class MmaStream(Tiling):
    source = "gemm/gemm_mma_stream.cu"
    tiles: int
    warps: int
    depth: int
    kept_steps: int = 0

    @classmethod
    def candidates(cls, chip: Chip, problem: Problem, tokens: int, width: int | None) -> Iterator[Self]:
        """For each height, the most warps that fit."""
        if not streams(problem, tokens):
            return
        width = min(width, 16) if width else next((w for w in _WIDTHS if tokens <= w), 16)
        # A lower tile of wide codes leaves room for 16 warps.
        heights: Sequence[int] = (
            (1, 2) if problem.layout.format.element.bits > 4 and width <= 8 else (1, 2, 4)
        )
        if problem.invariant:  # The warps split K, and other sizes would leave room for more or fewer.
            width, heights = 16, (1,)
        # A quantizer's pass takes two steps of a warp at once.
        most_warps = min(16 if width <= 8 else 4, max(4, (1 if problem.quantizes else 2) * problem.steps - 1))
        for tiles in heights:
            tilings = (
                cls(width, tiles, warps, depth, ceil_div(problem.steps, warps) * problem.quantizes)
                for warps, depth in product((16, 8, 4, 2), (3, 2))
                # With two steps a warp, a ring of two keeps x in place, and up to four it is the faster.
                if warps <= most_warps and (depth == 2 or problem.steps > 4 * warps)
            )
            fitting = [one for one in tilings if one.shared_bytes(problem) <= chip.shared_bytes][:1]
            yield from (one for one in fitting if one.kept_steps <= _MOST_QUANTIZED.get(width, 0))

    def microseconds(self, chip: Chip, problem: Problem, tokens: int, experts: int = 1) -> float:
        """The tallest tile wins that leaves no SM with much more than its share."""
        blocks = ceil_div(problem.n, self.rows) * ceil_div(tokens, self.tokens)
        work = max(self.tiles, 1.4)  # A lone tile is too little to hide a step's waits.
        # With no room beside the previous kernel, much weight has to wait for that one's end.
        crowded = chip.capability >= 90 and self.shared_bytes(problem) > chip.shared_bytes_each(2)
        late = crowded and problem.layout.size(problem.n, problem.k) > 10e6
        return ceil_div(blocks, chip.multiprocessors) * (work + 0.4 + self.tokens / 8) + 0.6 * late

    def grid(self, chip: Chip, problem: Problem, tokens: int) -> tuple[int, int]:
        across, down = ceil_div(tokens, self.tokens), ceil_div(problem.n, self.rows)
        # One block on every SM, idle or not, leaves each SM room for one block of the next kernel.
        return across, chip.multiprocessors if across == 1 else min(down, 65535)

    def shared_bytes(self, problem: Problem) -> int:
        layout = problem.layout
        group_bytes = max(layout.groups, 1) * (layout.scale_bytes + 1)
        stage = self.rows * (layout.step * layout.format.element.bits // 8 + group_bytes)
        x = self.tokens * (layout.step + (16 if layout.eight_bit else 8)) * ITEM_BYTES[problem.dtype]
        stage = round_up(stage + (1 if self.kept_steps else x), 128)
        kept = self.kept_steps * (x + 4 * self.tokens) + 8 * self.tokens if self.kept_steps else 0
        sums = round_up(self.warps * self.tokens * (self.rows + 2) * 4, 128)
        return round_up(self.warps * (self.depth * stage + kept), 16) + sums

    def with_norm(self, chip: Chip, problem: Problem) -> Self | None:
        """None if there is no room for all of x, or if it comes quantized."""
        steps = ceil_div(problem.steps, self.warps)
        takes_floats = (problem.quantizes or not problem.x_format) and has_prologue(problem.floats, problem.k)
        if not takes_floats or (self.tokens + 1) * steps * problem.layout.step > _MOST_KEPT:
            return None
        # Between a model's other kernels, an even share of the rows is worth more than a tall tile.
        low, tall = (ceil_div(problem.n, chip.multiprocessors * TILE_ROWS * t) * t for t in (1, self.tiles))
        tiles = 1 if self.tokens == 1 and 4 * low <= 3 * tall else self.tiles
        tilings = (replace(self, tiles=tiles, depth=depth, kept_steps=steps) for depth in (self.depth, 2))
        return next((one for one in tilings if one.shared_bytes(problem) <= chip.shared_bytes), None)

    @property
    def rows(self) -> int:
        return self.tiles * TILE_ROWS

    @property
    def threads(self) -> int:
        return self.warps * 32

    def program(self, problem: Problem) -> Program:
        operand = "f16" if problem.layout.eight_bit and not problem.layout.swizzled else problem.operand
        floats = problem.floats if self.kept_steps else "bfloat16"
        prologue = {"Float": CUDA_TYPES[floats], "NORM": problem.norm, "QUANTIZES": problem.quantizes}
        return super().program(problem).given(MMA=mma_instruction(operand), **prologue)
