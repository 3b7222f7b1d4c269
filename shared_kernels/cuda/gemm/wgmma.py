"""Hopper's wgmma kernels, which share the pipeline of csrc/gemm/sm90."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import ceil
from typing import ClassVar, Self

from shared_kernels.cuda.compiler import Program
from shared_kernels.cuda.gemm.kernel import Problem, Tiling
from shared_kernels.cuda.gemm.mma_stream import streams
from shared_kernels.cuda.prepack import SLAB_ROWS, STEP, TILE_ROWS
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import FLOAT_DTYPES, WHOLE, ceil_div
from shared_kernels.gpu.driver import Chip

WIDTHS = 16, 32, 48, 64, 96, 128, 160, 176, 192, 256
_NARROW = 16  # as in ring.cuh


def widest(problem: Problem) -> int:
    """Of the tiles that can gather their tokens."""
    if _takes_group_sums(problem):
        return 160 if problem.layout.eight_bit else 128
    return 176 if problem.layout.swizzled else 256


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


@dataclass(frozen=True)
class Pipeline(Tiling):
    tokens_a: ClassVar[bool] = False
    consumers: int
    tiles: int
    stages: int
    split: int = 1
    resident: int = 1
    multicast: int = 1

    @classmethod
    def candidates(cls, chip: Chip, problem: Problem, tokens: int, width: int | None) -> Iterator[Self]:
        heights, splits = ((1, 1), (2, 1), (3, 1), (2, 2)), (1,) if problem.invariant else (1, 2, 3, 4, 8)
        for across, (consumers, tiles), split in product([width] if width else WIDTHS, heights, splits):
            tiling = cls(across, consumers, tiles, 0, split)
            sums, most = tiling._sum_registers(problem)
            if problem.mapped and across > 128:  # Gathering takes more registers.
                most = 0 if consumers == 3 else min(most, 176)
            if sums > (min(most, 96) if consumers == 3 else most) or 2 * (split - 1) > problem.steps:
                continue
            # Only when needed: blocks that can share an SM do so even while others stand empty.
            room = 1 if sums > 32 or consumers * tiles > 2 else 4 - consumers
            resident = min(room, ceil_div(tiling.blocks(problem, tokens), _usable(chip, split)))
            budget = chip.shared_bytes_each(resident)
            tiling = replace(tiling, stages=min(tiling.stages_in(problem, budget), 16), resident=resident)
            if tiling.stages >= 2 and tiling.shared_bytes(problem) <= budget:
                yield tiling

    def _sum_registers(self, problem: Problem) -> tuple[int, int]:
        """How many a thread's sums take, and may take. Fresh sums take a second set."""
        return self.tokens, 192 if self.tiles == 1 else 0

    @abstractmethod
    def _step_cycles(self, problem: Problem) -> float: ...

    def microseconds(self, chip: Chip, problem: Problem, tokens: int, experts: int = 1) -> float:
        filled, outputs = self.blocks(problem, tokens) / _usable(chip, self.cluster), self.rows * self.tokens
        rounds: float = ceil(filled)
        if filled >= 4 and self.tokens >= 64:
            # A long run is short of power. Idle SMs leave theirs to the others, and small tiles waste it.
            rounds = (filled + rounds) / 2 * (1 + 1200 / outputs)
        cycles = max(self._step_cycles(problem), self.stage_bytes(problem) / 60)
        compute = (
            rounds * ceil_div(problem.steps, self.split) * cycles * (1.1 if self.stages == 2 else 1) / 1755
        )
        memory = experts * problem.layout.size(problem.n, problem.k) / 4.0e6
        if self.tokens < min(tokens / experts, 128):  # Each narrow tile fetches the weights again.
            memory *= 1.3
        if self.split == 1:
            overhead = 2.4 + rounds * outputs / (11_500 if self.tokens_a else 15_000)
        else:
            overhead = ceil(rounds / self.resident) * (2.1 + 0.16 * self.split) + rounds * outputs / 5_500
        return (compute**4 + memory**4) ** 0.25 + overhead

    def grid(self, chip: Chip, problem: Problem, tokens: int) -> tuple[int, int]:
        blocks, room = self.blocks(problem, tokens), chip.multiprocessors * self.resident
        return blocks if self.split > 1 else min(blocks, room - room % self.cluster), 1

    def blocks(self, problem: Problem, tokens: int) -> int:
        down, across = (1, self.multicast) if self.tokens_a else (self.multicast, 1)
        return ceil_div(problem.n, self.rows * down) * ceil_div(tokens, self.tokens * across) * self.cluster

    @property
    def rows(self) -> int:
        return self.consumers * self.tiles * SLAB_ROWS

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * 128

    @property
    def cluster(self) -> int:
        return self.split * self.multicast

    @property
    def box_rows(self) -> int:
        return self.tokens if self.tokens_a else self.tokens // self.multicast

    @property
    def box_tiles(self) -> int:
        return super().box_tiles // (self.multicast if self.tokens_a else 1)

    def stage_bytes(self, problem: Problem) -> int:
        x = self.tokens * (problem.layout.step * ITEM_BYTES[problem.dtype] + (4 if problem.x_format else 0))
        return x + self.rows // SLAB_ROWS * (problem.layout.record_bytes + 16) + 32  # with its barriers

    def shared_bytes(self, problem: Problem) -> int:
        partial_sums = self.rows * self.tokens * 4 + self.stages * 16 if self.split > 1 else 0
        return max(self.stages * self.stage_bytes(problem), partial_sums) + self._row_term_bytes

    def stages_in(self, problem: Problem, shared_bytes: int) -> int:
        return (shared_bytes - self._row_term_bytes) // self.stage_bytes(problem)

    @property
    def _row_term_bytes(self) -> int:
        return self.consumers * (self.rows // 2 if self.tokens_a else 1) * 16

    def program(self, problem: Problem) -> Program:
        program = super().program(problem).given(TOKENS_A=self.tokens_a)
        functions = "".join(
            _wgmma_function(width, problem.operand, not problem.layout.swizzled)
            for width in sorted({self.tokens, _NARROW})
        )
        return replace(program, headers={"gemm/sm90/wgmma.cuh": functions})


class Wgmma16Bit(Pipeline):
    source = "gemm/sm90/gemm_wgmma_16bit.cu"

    @classmethod
    def candidates(cls, chip: Chip, problem: Problem, tokens: int, width: int | None) -> Iterator[Self]:
        if takes_wgmma(chip, problem, tokens) and not (problem.layout.swizzled or _takes_group_sums(problem)):
            yield from super().candidates(chip, problem, tokens, width)

    def _sum_registers(self, problem: Problem) -> tuple[int, int]:
        return self.tokens * self.tiles // 2, 128

    def _step_cycles(self, problem: Problem) -> float:
        """One wgmma waits for the tensor cores, for decoding, or for lack of other warps to run."""
        issue = (
            20 + 26 / (self.consumers * self.resident) ** 1.3 + self.tokens / 4.2 + _further_decoding(problem)
        )
        return self.rows // SLAB_ROWS * problem.layout.step / 16 * max(self.tokens / 2 + 4, issue)

    def refined(self, chip: Chip, problem: Problem, tokens: int) -> Self:
        """Fetching a wide tile of x once for two blocks saves power, unless it costs a round."""
        narrowest, fewest_rounds = (128, 2) if problem.layout.step < STEP else (256, 4)
        if self.tokens < narrowest or self.consumers == 1 or self.split > 1:
            return self
        pair = replace(self, multicast=2)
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

    def _step_cycles(self, problem: Problem) -> float:
        """Shared memory is the limit: TMA fills it, wgmma reads it, and so may a scale for each token."""
        scale_reads = problem.x_format and problem.x_format.block[1] == STEP
        reads = self.rows // SLAB_ROWS * (64 + self.tokens * (1.75 if scale_reads else 1))
        return max(
            1.15 * (self.stage_bytes(problem) / 128 + reads), (240 + 2.4 * self.tokens) / self.resident
        )


class WgmmaGroups(Pipeline):
    source = "gemm/sm90/gemm_wgmma_groups.cu"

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
        return self.tokens + 32 * (not problem.layout.eight_bit), 192 if self.tiles == 1 else 0

    def _step_cycles(self, problem: Problem) -> float:
        """A slab waits for the tensor cores, or for decoding and for adding its fresh sums."""
        slab = max(2.8 * self.tokens + 64, 1.9 * self.tokens + 210)
        alone = (380 + 1.2 * self.tokens) / self.resident
        return ITEM_BYTES[problem.dtype] * max(self.rows // SLAB_ROWS * slab, alone)


class WgmmaTokensA(Pipeline):
    source, tokens_a, store_rows = "gemm/sm90/gemm_wgmma_tokens_a.cu", True, 8

    @classmethod
    def candidates(cls, chip: Chip, problem: Problem, tokens: int, width: int | None) -> Iterator[Self]:
        """128 rows of the prepack must have one scale in a step, or one for each half of a gate."""
        format = problem.layout.format
        blocks = format.block == (STEP, STEP) and not (problem.layout.gated and problem.n % STEP)
        fp8 = takes_wgmma(chip, problem, tokens) and problem.layout.swizzled and problem.operand == "e4m3"
        # It applies scales in another order than the kernel for few tokens, and stores no halves apart.
        barred = problem.invariant or (problem.layout.gated and not (problem.gate or problem.mapped))
        if fp8 and width in (None, 128) and (format.block[1] == WHOLE or blocks) and not barred:
            # A multicast pair shares weights, so it needs tiles of tokens that pair up, and of one expert.
            multicast = 1 if problem.mapped or ceil_div(tokens, 128) % 2 else 2
            for tiles in (1, 2):
                tiling = cls(128, 2, tiles, 0, multicast=multicast)
                yield replace(tiling, stages=tiling.stages_in(problem, chip.shared_bytes))

    def _step_cycles(self, problem: Problem) -> float:
        """The tensor cores are the limit, or L2 if a small tile fetches all of its operands."""
        return self.rows // SLAB_ROWS * (315 if self.tiles == self.multicast == 1 else 295)


def _usable(chip: Chip, cluster: int) -> int:
    """A cluster stays within a group of 16 or 18 SMs, which strands some unless its size is 1 or 2."""
    if cluster <= 2:
        return chip.multiprocessors
    return chip.multiprocessors * 10 // 11 - (cluster if cluster % 2 else 0)


def _further_decoding(problem: Problem) -> int:
    """About how many more instructions a fragment takes than one of symmetric INT4 in bf16."""
    format, grouped, bf16 = problem.layout.format, problem.layout.groups > 0, problem.dtype == "bfloat16"
    if format.element.bits > 8:
        return 0
    if format.element.is_integer:
        return 4 if grouped and (format.zero_point or not bf16) else 0
    return (1 if format.element.bits == 4 and bf16 else 9) + 4 * grouped


def _wgmma_function(tokens: int, operand: str, in_registers: bool) -> str:
    """PTX names every accumulator, so each width of wgmma is its own text."""
    count = tokens // 2
    ptx_sum, c_sum, constraint = ("s32", "int", "r") if operand == "s8" else ("f32", "float", "f")
    depth, signs = {"s8": (32, ""), "e4m3": (32, ", 1, 1")}.get(operand, (16, ", 1, 1, 0"))
    if in_registers:
        c_left, ptx_left = "const u32*", f"{{{_operands(count + 2, 4)}}}"
        left = ", ".join(f'"r"(a[{i}])' for i in range(4))
    else:
        c_left, ptx_left, left = "u64", f"%{count + 2}", '"l"(a)'
    outputs = ", ".join(f'"+{constraint}"(sums[{i}])' for i in range(count))
    return f"""
inline void wgmma({c_sum} (&sums)[{count}], {c_left} a, u64 b, bool add) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{count + 1}, 0; "
               "wgmma.mma_async.sync.aligned.m64n{tokens}k{depth}.{ptx_sum}.{operand}.{operand} "
               "{{{_operands(0, count)}}}, {ptx_left}, %{count}, add{signs}; }}"
               : {outputs}
               : "l"(b), "r"(int(add)), {left});
}}"""


def _operands(first: int, count: int) -> str:
    return ", ".join(f"%{i}" for i in range(first, first + count))
