"""The GEMM kernels: how each is built for a tiling, and launched."""

from collections.abc import Callable
from functools import cache, partial
from math import gcd
from typing import NamedTuple

from shared_kernels.cuda.compiler import CUDA_TYPES, Program, format_constants
from shared_kernels.cuda.problem import MmaTiling, Problem, Tiling, WgmmaTiling
from shared_kernels.cuda.tiling import choose_tiling
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.epilogue import Curve
from shared_kernels.formats import ceil_div
from shared_kernels.gpu.driver import Chip, Device, tensor_map
from shared_kernels.gpu.launcher import Kernel

_PROBLEM, _MAPPING, _NO_MAPPING = "PiiPPPqPii", "PPPPqif", "48x"  # as in gemm.cuh
_NARROW = 16  # as in ring.cuh
_PTX_TYPES = {"bfloat16": "bf16", "float32": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "int8": "s8"}

# weights, x, x_stride, bias, y, stream, x's scales and their stride
Launch = Callable[[int, int, int, int, int, int, int, int], None]


class CudaGemm:
    """One prepacked weight. Layers of one shape share their launches."""

    def __init__(self, device: Device, problem: Problem, weights: int) -> None:
        self._weights, self._launches = weights, _launches(device, problem)
        self.variants = partial(_variants, device, problem)

    def __call__(
        self,
        x: int,
        tokens: int,
        x_stride: int,
        bias: int,
        y: int,
        stream: int,
        scales: int = 0,
        stride: int = 0,
    ) -> None:
        self._launches[tokens](self._weights, x, x_stride, bias, y, stream, scales, stride)


class _Launches(dict[int, Launch]):
    """The launch for each number of tokens, planned when first asked for."""

    def __init__(self, device: Device, problem: Problem) -> None:
        self._device, self._problem = device, problem

    def __missing__(self, tokens: int) -> Launch:
        tiling = choose_tiling(self._device.chip, self._problem, tokens)
        launch = self[tokens] = plan(self._device, self._problem, tokens, tiling)
        return launch


_launches = cache(_Launches)


@cache
def _variants(device: Device, problem: Problem, most_tokens: int) -> set["Variant"]:
    counts = 1, 4, 8, *range(16, most_tokens + 16, 16)
    return {variant(device, problem, choose_tiling(device.chip, problem, tokens)) for tokens in counts}


def plan(device: Device, problem: Problem, tokens: int, tiling: Tiling) -> Launch:
    n, k, kernel = problem.n, problem.k, variant(device, problem, tiling)()
    across, down = grid(device.chip, problem, tokens, tiling)
    if isinstance(tiling, MmaTiling):

        def launch_mma(weights: int, x: int, x_stride: int, bias: int, y: int, stream: int, *_: int) -> None:
            kernel(across, down, stream, weights, n, k, x, bias, y, x_stride, 0, 0, tokens)

        return launch_mma

    item_bytes, box_rows = ITEM_BYTES[problem.dtype], tiling.box_rows

    def launch_wgmma(
        weights: int, x: int, x_stride: int, bias: int, y: int, stream: int, *scales: int
    ) -> None:
        x_map = tensor_map(device, x, item_bytes, tokens, k, x_stride, box_rows)
        kernel(across, down, stream, weights, n, k, x, bias, y, x_stride, *scales, tokens, x_map)

    return launch_wgmma


def grid(chip: Chip, problem: Problem, tokens: int, tiling: Tiling) -> tuple[int, int]:
    if isinstance(tiling, MmaTiling):
        across, down = ceil_div(tokens, tiling.tokens), ceil_div(problem.n, tiling.rows)
        # One block on every SM, idle or not, leaves each SM room for one block of the next kernel.
        return across, chip.multiprocessors if across == 1 else min(down, 65535)
    blocks, room = tiling.blocks(problem, tokens), chip.multiprocessors * tiling.resident
    return blocks if tiling.split > 1 else min(blocks, room - room % tiling.cluster), 1


def program(problem: Problem, tiling: Tiling) -> Program:
    constants = {
        **problem.layout.constants(),
        **{name.upper(): value for name, value in tiling._asdict().items()},
        "Activation": CUDA_TYPES[problem.dtype],
        "Output": CUDA_TYPES[problem.out_dtype],
        "ROW_MULTIPLE": _row_multiple(problem, tiling),
        "MAPPED": problem.mapped,
        **{f"GATE_{name.upper()}": value for name, value in (problem.gate or Curve())._asdict().items()},
        "FANOUT": problem.fanout,
        "FACTORS": problem.factors,
        "SHARED_BYTES": tiling.shared_bytes(problem),
    }
    operand = _PTX_TYPES[problem.dtype]
    if isinstance(tiling, MmaTiling):
        return Program("gemm_mma.cu", {**constants, "HALF_PTX": f'"{operand}"'})
    x = format_constants(problem.x_format) if problem.x_format else {}
    constants["XScale"] = x.get("Scale", "Float32")
    constants |= {f"X_{side}": x.get(side, 0) for side in ("BLOCK_ROWS", "BLOCK_COLUMNS")}
    source = (
        "gemm_tokens_left.cu"
        if tiling.tokens_left
        else "gemm_wgmma8.cu"
        if problem.x_format
        else "gemm_wgmma.cu"
    )
    widths = {tiling.tokens, _NARROW}
    return Program(
        source, constants, {"wgmma.cuh": "".join(_wgmma_function(w, operand) for w in sorted(widths))}
    )


class Variant(NamedTuple):
    """Called, it gives its kernel, compiled and loaded once."""

    device: Device
    problem: Problem
    tiling: Tiling

    def __call__(self) -> Kernel:
        return _kernel(*self)


def variant(device: Device, problem: Problem, tiling: Tiling) -> Variant:
    # Of the sizes, a kernel is compiled only for what divides N.
    return Variant(device, problem._replace(n=_row_multiple(problem, tiling), k=0), tiling)


def _row_multiple(problem: Problem, tiling: Tiling) -> int:
    """The most rows that divide N and can leave in one store."""
    return gcd(problem.n, 8 if isinstance(tiling, WgmmaTiling) and tiling.tokens_left else 2)


@cache
def _kernel(device: Device, problem: Problem, tiling: Tiling) -> Kernel:
    binary = program(problem, tiling).binary(device.chip.capability)
    sizes = tiling.threads, tiling.shared_bytes(problem)
    arguments = _PROBLEM + (_MAPPING if problem.mapped else _NO_MAPPING)
    if isinstance(tiling, MmaTiling):
        return Kernel(device, binary, "gemm_mma", [arguments], *sizes, overlap=True)
    return Kernel(device, binary, "gemm_wgmma", [arguments, "128s"], *sizes, tiling.cluster, overlap=True)


def _wgmma_function(tokens: int, operand: str) -> str:
    """PTX names every accumulator, so each width of wgmma is its own text."""
    count = tokens // 2
    ptx_sum, c_sum, constraint = ("s32", "u32", "r") if operand == "s8" else ("f32", "float", "f")
    if operand in ("s8", "e4m3"):
        depth, signs = 32, ", 1, 1" if operand == "e4m3" else ""
        c_left, ptx_left, left = "u64", f"%{count + 2}", '"l"(a)'
    else:
        depth, signs = 16, ", 1, 1, 0"
        c_left, ptx_left = "const u32*", f"{{{_operands(count + 2, 4)}}}"
        left = ", ".join(f'"r"(a[{i}])' for i in range(4))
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
