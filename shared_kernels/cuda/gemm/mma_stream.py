"""The mma.sync kernel that streams weights past few tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from shared_kernels.cuda.compiler import Program
from shared_kernels.cuda.gemm.kernel import Problem, Tiling, mma_instruction
from shared_kernels.cuda.prepack import TILE_ROWS
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import ceil_div, round_up
from shared_kernels.gpu.driver import Chip

FEW_TOKENS = 4
_MOST_NORMED = 3072  # The items of x and the gain that a warp's registers hold without spilling.


def streams(problem: Problem, tokens: int) -> bool:
    """No other kernel takes float32."""
    return problem.dtype == "float32" or (
        tokens <= FEW_TOKENS and not (problem.layout.swizzled or problem.invariant)
    )


@dataclass(frozen=True)
class MmaStream(Tiling):
    source = "gemm/gemm_mma_stream.cu"
    tiles: int
    warps: int
    depth: int
    normed_steps: int = 0

    @classmethod
    def candidates(cls, chip: Chip, problem: Problem, tokens: int, width: int | None) -> Iterator[Self]:
        """For each height, the most warps that fit."""
        if not streams(problem, tokens):
            return
        width = min(width, 16) if width else next((w for w in (2, 4, 8) if tokens <= w), 16)
        # A lower tile of wide codes leaves room for 16 warps.
        heights: Sequence[int] = (
            (1, 2) if problem.layout.format.element.bits > 4 and width <= 8 else (1, 2, 4)
        )
        if problem.invariant:  # The warps split K, and other sizes would leave room for more or fewer.
            width, heights = 16, (1,)
        most_warps = min(16 if width <= 8 else 4, max(4, 2 * problem.steps - 1))
        for tiles in heights:
            tilings = (
                cls(width, tiles, warps, depth)
                for warps, depth in product((16, 8, 4, 2), (3, 2))
                # With two steps a warp, a ring of two keeps x in place.
                if warps <= most_warps and (depth == 2 or problem.steps > 2 * warps)
            )
            yield from [one for one in tilings if one.shared_bytes(problem) <= chip.shared_bytes][:1]

    def microseconds(self, chip: Chip, problem: Problem, tokens: int, experts: int = 1) -> float:
        """The tallest tile wins that leaves no SM with much more than its share."""
        blocks = ceil_div(problem.n, self.rows) * ceil_div(tokens, self.tokens)
        work = max(self.tiles, 1.4)  # A lone tile is too little to hide a step's waits.
        return ceil_div(blocks, chip.multiprocessors) * (work + 0.4 + self.tokens / 8)

    def grid(self, chip: Chip, problem: Problem, tokens: int) -> tuple[int, int]:
        across, down = ceil_div(tokens, self.tokens), ceil_div(problem.n, self.rows)
        # One block on every SM, idle or not, leaves each SM room for one block of the next kernel.
        return across, chip.multiprocessors if across == 1 else min(down, 65535)

    def shared_bytes(self, problem: Problem) -> int:
        layout = problem.layout
        group_bytes = max(layout.groups, 1) * (layout.scale_bytes + 1)
        stage = self.rows * (layout.step * layout.format.element.bits // 8 + group_bytes)
        x = self.tokens * (layout.step + (16 if layout.eight_bit else 8)) * ITEM_BYTES[problem.dtype]
        all_x = self.depth * x
        if self.normed_steps:  # x lies apart with its sums of squares, and a stage has 16 bytes in its place.
            all_x = self.normed_steps * x + 4 * self.tokens + 16 * self.depth
        return self.warps * (self.depth * stage + all_x + round_up(self.tokens * (self.rows + 2) * 4, 16))

    @staticmethod
    def normalizes(problem: Problem) -> bool:
        """The norm takes 16-bit floats, eight at a time."""
        return ITEM_BYTES[problem.dtype] == 2 and not problem.x_format and problem.k % 8 == 0

    def with_norm(self, chip: Chip, problem: Problem) -> Self | None:
        """None if there is no room for all of x."""
        steps = ceil_div(problem.steps, self.warps)
        if not self.normalizes(problem) or (self.tokens + 1) * steps * problem.layout.step > _MOST_NORMED:
            return None
        tilings = (replace(self, depth=depth, normed_steps=steps) for depth in (self.depth, 2))
        return next((one for one in tilings if one.shared_bytes(problem) <= chip.shared_bytes), None)

    @property
    def rows(self) -> int:
        return self.tiles * TILE_ROWS

    @property
    def threads(self) -> int:
        return self.warps * 32

    def program(self, problem: Problem) -> Program:
        operand = "f16" if problem.layout.eight_bit else problem.operand
        return super().program(problem).given(MMA=mma_instruction(operand))
