"""What Hopper's wgmma kernels share: the ways to tile and split a product, their memory, and their cost."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import ceil, lcm
from typing import Any, ClassVar, Self

from shared_kernels.cuda.compiler import Program
from shared_kernels.cuda.gemm.kernel import Problem, Tiling
from shared_kernels.cuda.prepack import SLAB_ROWS
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import ceil_div
from shared_kernels.gpu.driver import Chip

WIDTHS = 16, 32, 48, 64, 96, 128, 160, 176, 192, 256
_NARROW = 16  # as in ring.cuh
_HOPPER_SHARED_BYTES = 227 * 1024
_QUANTIZER_BYTES = 1024  # Every block reserves so many, and one of the next quantizer's must fit beside ours.
_MOST_STAGES = 18


@dataclass(frozen=True)
class Pipeline(Tiling):
    """The fields are explained in csrc/gemm/sm90/ring.cuh."""

    tokens_a: ClassVar[bool] = False
    heights: ClassVar[Sequence[tuple[int, int]]] = (1, 1), (2, 1), (3, 1)  # consumers and tiles
    k_groupings: ClassVar[Sequence[int]] = 1, 2, 3
    consumers: int
    tiles: int
    stages: int
    split: int = 1
    resident: int = 1
    multicast: int = 1
    k_groups: int = 1
    stream_k: bool = False
    halves: bool = False
    short_tail: bool = False

    @classmethod
    def candidates(cls, chip: Chip, problem: Problem, tokens: int, width: int | None) -> Iterator[Self]:
        for across in [width] if width else [one for one in WIDTHS if one <= max(2 * tokens - 1, 16)]:
            for (consumers, tiles), way in product(cls.heights, cls._ways_to_split(problem, across)):
                tiling = cls(across, consumers, tiles, 0, **way)
                if tiling._has_registers(problem):
                    yield from tiling._with_stages(chip, problem, tokens)

    @classmethod
    def _ways_to_split(cls, problem: Problem, width: int) -> list[dict[str, Any]]:
        if problem.invariant:
            # Where decoding is the limit, two halves of K let few tokens fill the chip. That must not
            # go by N, or joining layers would change their bits.
            in_halves = problem.steps >= 8 and not problem.layout.swizzled
            return [{"split": 2}, {"halves": True}] if in_halves else [{}]
        ways: list[dict[str, Any]] = [
            {"split": split, "k_groups": k_groups}
            for split, k_groups in product((1, 2, 3, 4, 8), cls.k_groupings if width <= 64 else (1,))
            if 2 * (split * k_groups - 1) <= problem.steps
        ]
        return [*ways, {"stream_k": True}] if problem.has_scratch and width >= 96 else ways

    def _sum_registers(self, problem: Problem) -> tuple[int, int]:
        """How many a thread's sums take, and may take. Fresh sums take a second set."""
        return self.tokens, 192

    def _held_sums(self, problem: Problem) -> int:
        return self._sum_registers(problem)[0] + self.halves * self.tokens * self.tiles // 2

    def _has_registers(self, problem: Problem) -> bool:
        _, most = self._sum_registers(problem)
        if problem.mapped:  # Gathering takes more.
            most = 0 if self.consumers >= 3 and self.tokens > 128 else min(most, 176)
        if self.stream_k:  # So does adding a helper's sums.
            most = 0 if self.tiles > 1 else min(most, 80 if self.consumers == 3 else 176)
        most = min(most, {3: 96, 4: 32}.get(self.warpgroups, most))
        return self._held_sums(problem) <= most and 1 in (self.k_groups, self.consumers)

    def _most_resident(self, problem: Problem) -> int:
        """As far as registers allow."""
        slabs = self.warpgroups * self.tiles
        if self._held_sums(problem) > 32:
            return 1
        if slabs == self.k_groups == 3 and self.tokens == 16 and not problem.mapped:
            return 2
        return max(4 - slabs, 1)

    def _with_stages(self, chip: Chip, problem: Problem, tokens: int) -> Iterator[Self]:
        """Room for more blocks than an SM needs lets the next kernel fetch its weights meanwhile."""
        most = self._most_resident(problem)
        needed = min(most, ceil_div(self.blocks(problem, tokens), _usable(chip, self.split)))
        turn = lcm(self.k_groups, min(self.k_groups, 2))  # Two producers then take turns too.
        # Behind a quantizer blocks do share SMs, which only a kernel that decodes nothing can afford.
        spare = min(most, 2) if problem.layout.swizzled or not problem.x_format else 1
        for resident in range(needed, max(needed, spare) + 1):
            tiling = replace(self, resident=resident)
            budget = chip.shared_bytes_each(resident) - _QUANTIZER_BYTES * problem.layout.eight_bit
            stages = min(tiling.stages_in(problem, budget), _MOST_STAGES) // turn * turn
            tiling = replace(tiling, stages=stages)
            if stages >= (2 if turn == 1 else 3) * self.k_groups and tiling.shared_bytes(problem) <= budget:
                yield tiling

    @abstractmethod
    def _step_cycles(self, problem: Problem, together: int) -> float:
        """Of one block, when so many run on its SM."""

    def microseconds(self, chip: Chip, problem: Problem, tokens: int, experts: int = 1) -> float:
        room = self.grid(chip, problem, tokens)[0] if self.stream_k else _usable(chip, self.cluster)
        filled, outputs = self.blocks(problem, tokens) / room, self.rows * self.tokens
        rounds = filled if self.stream_k else ceil(filled)
        if self.short_tail and filled > 1 and 0 < filled % 1 <= 0.5:
            rounds -= 1 / 3  # Half a tile takes more than half the time.
        if self.tokens >= 64 and (filled >= 4 or tokens * problem.n * problem.k > 25e9):
            # A long run is short of power. Small tiles waste it, and idle SMs leave theirs to the others.
            rounds = (rounds if filled < 4 else (filled + rounds) / 2) * (1 + 1070 / outputs)
        if 0.55 < filled <= self.resident - 1 and not problem.layout.swizzled:
            # After a kernel that left no room, blocks share the first SMs to be free while others stay empty.
            rounds *= 1.35

        together = min(ceil(filled), self.resident)
        refill = 2790 / ((self.stages - self.k_groups) * together)
        # Blocks that are far apart along K find less of each other's loads in L2.
        out_of_step = self.stream_k and filled > 1 and problem.steps >= 128
        fetch = self.stage_bytes(problem) / (41 if out_of_step else 60)
        cycles = max(self._step_cycles(problem, together), fetch, refill)
        cycles += (together > 1) * 0.7 * (self.tokens - _NARROW)  # Each of them fetches x for itself.
        compute = rounds * ceil_div(problem.steps, self.split) * cycles / 1755
        weight_bytes = experts * problem.layout.size(problem.n, problem.k)
        # Each narrow tile fetches the weights again.
        memory = weight_bytes / 4.3e6 * (1.53 if self.tokens < min(tokens / experts, 128) else 1)

        overhead = 2.4 + rounds * outputs / 8000
        if self.k_parts > 1:
            waves, sent = ceil(filled / self.resident), self.k_groups - (self.split == 1)
            overhead += 2 * (waves - 1) + 0.13 * self.split + rounds * outputs * sent / 5560
        if self.stream_k:
            overhead += 3 + outputs * (1 + ceil(1 / filled)) / 8870
        if self.resident > 1 and not problem.mapped:
            # In free room the next kernel fetches early. While a quantizer runs, a whole ring fills anyway.
            saving = 0.7 * (weight_bytes < 20e6) if problem.x_format else 2.0 / self.consumers
            overhead -= saving * min(max(self.resident - filled, 0), 1)
        return (compute**4 + memory**4) ** 0.25 + overhead

    def grid(self, chip: Chip, problem: Problem, tokens: int) -> tuple[int, int]:
        blocks, room = self.blocks(problem, tokens), chip.multiprocessors * self.resident
        room -= room % self.cluster
        if self.stream_k:  # A few SMs stay idle if then no block needs two tiles.
            return room - room % blocks if room % blocks <= room // 10 else room, 1
        return blocks if self.k_parts > 1 else min(blocks, room), 1

    def blocks(self, problem: Problem, tokens: int) -> int:
        down, across = (1, self.multicast) if self.tokens_a else (self.multicast, 1)
        return ceil_div(problem.n, self.rows * down) * ceil_div(tokens, self.tokens * across) * self.cluster

    @property
    def rows(self) -> int:
        return self.consumers * self.tiles * SLAB_ROWS

    @property
    def warpgroups(self) -> int:
        return self.consumers * self.k_groups

    @property
    def k_parts(self) -> int:
        return self.split * self.k_groups

    @property
    def threads(self) -> int:
        return (self.warpgroups + 1) * 128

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
        over_ring = 0 if self._inbox_apart else self._inbox_bytes + 16 * self.stages
        return max(self.stages * self.stage_bytes(problem), over_ring) + self._bytes_beside_ring

    def stages_in(self, problem: Problem, shared_bytes: int) -> int:
        return (shared_bytes - self._bytes_beside_ring) // self.stage_bytes(problem)

    def scratch_bytes(self, blocks: int) -> int:
        """Each warp has its sums, and a line for their flag."""
        return self.stream_k * blocks * (self.rows * self.tokens * 4 + self.consumers * 4 * 128)

    @property
    def _inbox_bytes(self) -> int:
        return (self.k_parts > 1) * self.k_parts * self.rows * ceil_div(self.tokens // 8, self.split) * 32

    @property
    def _inbox_apart(self) -> bool:
        """That spares a barrier, which is worth an eighth of the ring."""
        return 0 < self._inbox_bytes <= _HOPPER_SHARED_BYTES // self.resident // 8

    @property
    def _bytes_beside_ring(self) -> int:
        row_terms = self.consumers * (self.rows // 2 if self.tokens_a else 1) * 16
        return row_terms + (self._inbox_bytes if self._inbox_apart else 16) + 16

    def program(self, problem: Problem) -> Program:
        program = super().program(problem).given(TOKENS_A=self.tokens_a, INBOX_APART=self._inbox_apart)
        functions = "".join(
            _wgmma_function(width, problem.operand, not problem.layout.swizzled)
            for width in sorted({self.tokens, _NARROW})
        )
        return replace(program, headers={"gemm/sm90/wgmma.cuh": functions})


def _usable(chip: Chip, cluster: int) -> int:
    """A cluster stays within a group of 16 or 18 SMs, which strands some unless its size is 1 or 2."""
    if cluster <= 2:
        return chip.multiprocessors
    return chip.multiprocessors * 10 // 11 - (cluster if cluster % 2 else 0)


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
