"""A product as the GEMM kernels see it, and the ways that they can tile it."""

from typing import NamedTuple

from shared_kernels.cuda.prepack import SLAB_ROWS, TILE_ROWS, Layout
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.epilogue import Curve
from shared_kernels.formats import Format, ceil_div, round_up


class Problem(NamedTuple):
    layout: Layout
    n: int
    k: int
    dtype: str  # of x
    out_dtype: str
    x_format: Format | None = None  # if x is quantized
    mapped: bool = False
    gate: Curve | None = None
    fanout: int = 1
    factors: bool = False

    @property
    def steps(self) -> int:
        return ceil_div(self.k, self.layout.step)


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
        stage = self.rows * (layout.step * layout.format.element.bits // 8 + group_bytes)
        stage += self.tokens * (layout.step + 8) * ITEM_BYTES[problem.dtype]
        return self.warps * (self.depth * stage + round_up(self.tokens * (self.rows + 2) * 4, 16))


class WgmmaTiling(NamedTuple):
    """The compile-time constants of pipeline.cuh."""

    tokens: int
    consumers: int
    tiles: int
    stages: int
    burst: int
    split: int
    resident: int
    tokens_left: bool = False  # for gemm_tokens_left.cu
    twins: int = 1

    @property
    def rows(self) -> int:
        return self.consumers * self.tiles * SLAB_ROWS

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * 128

    @property
    def cluster(self) -> int:
        return self.split * self.twins

    @property
    def box_rows(self) -> int:
        """The tokens that one block fetches. Twins halve the fetching of the right operand."""
        return self.tokens if self.tokens_left else self.tokens // self.twins

    def blocks(self, problem: Problem, tokens: int) -> int:
        down, across = (1, self.twins) if self.tokens_left else (self.twins, 1)
        return ceil_div(problem.n, self.rows * down) * ceil_div(tokens, self.tokens * across) * self.cluster

    def stage_bytes(self, problem: Problem) -> int:
        layout = problem.layout
        x = self.tokens * (layout.step * ITEM_BYTES[problem.dtype] + (4 if problem.x_format else 0))
        return x + self.rows // SLAB_ROWS * (layout.record_bytes + 16) + 32  # with its barriers

    def shared_bytes(self, problem: Problem) -> int:
        partial_sums = self.rows * self.tokens * 4 + self.stages * 16 if self.split > 1 else 0
        return max(self.stages * self.stage_bytes(problem), partial_sums) + self._row_term_bytes

    def stages_in(self, problem: Problem, shared_bytes: int) -> int:
        return (shared_bytes - self._row_term_bytes) // self.stage_bytes(problem)

    @property
    def _row_term_bytes(self) -> int:
        return self.consumers * (self.rows // 2 if self.tokens_left else 1) * 16


Tiling = MmaTiling | WgmmaTiling
