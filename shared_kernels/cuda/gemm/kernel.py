"""A product as the GEMM kernels see it, and what each kernel says of itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cache
from math import gcd, inf
from pathlib import PurePath
from typing import ClassVar, NamedTuple, Self

from shared_kernels.cuda.compiler import CUDA_TYPES, Program, format_constants
from shared_kernels.cuda.prepack import SLAB_ROWS, TILE_ROWS, Layout
from shared_kernels.epilogue import Curve
from shared_kernels.formats import WHOLE, Format, ceil_div
from shared_kernels.gpu.driver import Chip, Device
from shared_kernels.gpu.launcher import Kernel

# As in problem.cuh. One of the others follows the first. The gate's limit is a dense product's last.
_PROBLEM, _MAPPING, _PLAIN, _DENSE = "PiiPPPqPii", "PPPPqifi4x", "Pq40x", "PPfP12xf8x"
_TENSOR_MAP_BYTES = 128
_PTX_TYPES = {"bfloat16": "bf16", "float32": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "int8": "s8"}


class Problem(NamedTuple):
    layout: Layout
    n: int
    k: int
    dtype: str  # of x
    out_dtype: str
    x_format: Format | None = None  # if x has scales
    mapped: bool = False
    gate: Curve | None = None
    fanout: int = 1
    factors: bool = False
    plain: bool = False  # The weights are FP8 in the plain layout, and are swizzled on their way in.
    invariant: bool = False  # Every tiling must add a token's products in the same order.
    gate_limit: float = inf  # of a dense product
    norm: bool = False  # x goes through an RMS norm first.
    residual: bool = False
    quantizes: bool = False  # x comes as floats of y's dtype, and the kernel finds its codes and scales.

    @property
    def has_scratch(self) -> bool:
        return not (self.mapped or self.plain)

    @property
    def floats(self) -> str:
        """The dtype that x comes in, unless it comes as codes."""
        return self.out_dtype if self.quantizes else self.dtype

    @property
    def steps(self) -> int:
        return ceil_div(self.k, self.layout.step)

    @property
    def x_in_groups(self) -> bool:
        return bool(self.x_format and self.x_format.block[1] != WHOLE)

    @property
    def operand(self) -> str:
        """The type that the tensor cores multiply, as PTX spells it."""
        return _PTX_TYPES[self.dtype]


def mma_instruction(operand: str) -> str:
    """The shape and types of mma.sync, as a C string."""
    depth, sums = {"s8": (32, "s32"), "e4m3": (32, "f32")}.get(operand, (16, "f32"))
    return f'"m16n8k{depth}.row.col.{sums}.{operand}.{operand}.{sums}"'


@dataclass(frozen=True)
class Tiling(ABC):
    """A subclass is one kernel, whose symbol is its source's name. The fields are its parameters."""

    source: ClassVar[str]
    store_rows: ClassVar[int] = 2  # The most rows of y that leave in one store.
    tokens: int

    @classmethod
    @abstractmethod
    def candidates(cls, chip: Chip, problem: Problem, tokens: int, width: int | None) -> Iterator[Self]:
        """None for a problem that it does not accept. Under a mapping, their tokens divide `width`."""

    @abstractmethod
    def microseconds(self, chip: Chip, problem: Problem, tokens: int, experts: int = 1) -> float:
        """A rough model with constants measured on Hopper. Only the order that it gives matters."""

    def refined(self, chip: Chip, problem: Problem, tokens: int) -> Self:
        """What the cheapest candidate becomes, for gains that the model does not see."""
        return self

    @abstractmethod
    def grid(self, chip: Chip, problem: Problem, tokens: int) -> tuple[int, int]: ...

    @abstractmethod
    def shared_bytes(self, problem: Problem) -> int: ...

    def scratch_bytes(self, blocks: int) -> int:
        """Of global memory, for a dense product."""
        return 0

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    def cluster(self) -> int:
        return 1

    @property
    def box_rows(self) -> int:
        """The tokens that a block fetches through a tensor map, if it takes one."""
        return 0

    @property
    def box_tiles(self) -> int:
        """The tiles of plain weights that one copy through a tensor map fetches."""
        return SLAB_ROWS // TILE_ROWS

    def program(self, problem: Problem) -> Program:
        gate = {f"gate_{name}": value for name, value in (problem.gate or Curve())._asdict().items()}
        x = format_constants(problem.x_format) if problem.x_format else {}
        constants = {
            **problem.layout.constants(),
            **{name.upper(): value for name, value in (asdict(self) | gate).items()},
            "Activation": CUDA_TYPES[problem.dtype],
            "X_SCALED": bool(x),
            "XScale": x.get("Scale", "Float32"),
            **{f"X_{side}": x.get(side, 0) for side in ("BLOCK_ROWS", "BLOCK_COLUMNS")},
            "Output": CUDA_TYPES[problem.out_dtype],
            "ROW_MULTIPLE": gcd(problem.n, self.store_rows),
            "JOINS": bool(problem.gate),
            "RESIDUAL": problem.residual,
            "MAPPED": problem.mapped,
            "FANOUT": problem.fanout,
            "FACTORS": problem.factors,
            "PLAIN": problem.plain,
            "SHARED_BYTES": self.shared_bytes(problem),
        }
        return Program(self.source, constants)

    def variant(self, device: Device, problem: Problem) -> "Variant":
        # Of the sizes, a kernel is compiled only for what divides N.
        return Variant(device, problem._replace(n=gcd(problem.n, self.store_rows), k=0), self)


class Variant(NamedTuple):
    """Called, it gives its kernel, compiled and loaded once."""

    device: Device
    problem: Problem
    tiling: Tiling

    def __call__(self) -> Kernel:
        return _load(*self)


@cache
def _load(device: Device, problem: Problem, tiling: Tiling) -> Kernel:
    binary, symbol = tiling.program(problem).binary_for(device), PurePath(tiling.source).stem
    signature = [_PROBLEM + (_MAPPING if problem.mapped else _PLAIN if problem.plain else _DENSE)]
    if tiling.box_rows:
        signature.append(f"{_TENSOR_MAP_BYTES * (1 if problem.mapped else 2 + problem.plain)}s")
    sizes = tiling.threads, tiling.shared_bytes(problem), tiling.cluster
    return Kernel(device, binary, symbol, signature, *sizes, overlap=True)
