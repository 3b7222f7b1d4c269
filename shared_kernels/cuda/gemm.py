"""The GEMM kernels: how each is built for a tiling, and launched."""

from collections.abc import Callable
from functools import cache

from shared_kernels.cuda import prepack
from shared_kernels.cuda.compiler import CUDA_TYPES, Program
from shared_kernels.cuda.tiling import MmaTiling, Tiling, choose_tiling
from shared_kernels.formats import Format, ceil_div, round_up
from shared_kernels.gpu.driver import Device, tensor_map
from shared_kernels.gpu.launcher import Kernel

_PROBLEM = "PiiPPPqi"  # gemm.cuh's Problem

# weights, x, x_stride, bias, y, stream
Launch = Callable[[int, int, int, int, int, int], None]


class CudaGemm:
    """One prepacked weight. Layers of one shape share their launches."""

    def __init__(self, device: Device, format: Format, n: int, k: int, weights: int, dtype: str) -> None:
        self._weights = weights
        self._launches = _launches(device, format, n, k, dtype)

    def __call__(self, x: int, tokens: int, x_stride: int, bias: int, y: int, stream: int) -> None:
        self._launches[tokens](self._weights, x, x_stride, bias, y, stream)


class _Launches(dict[int, Launch]):
    """The launch for each number of tokens, planned when first asked for."""

    def __init__(self, device: Device, format: Format, n: int, k: int, dtype: str) -> None:
        self._device, self._weight = device, (format, n, k, dtype)

    def __missing__(self, tokens: int) -> Launch:
        tiling = choose_tiling(self._device.chip, *self._weight, tokens)
        launch = self[tokens] = plan(self._device, *self._weight, tokens, tiling)
        return launch


_launches = cache(_Launches)


def plan(device: Device, format: Format, n: int, k: int, dtype: str, tokens: int, tiling: Tiling) -> Launch:
    kernel = _kernel(device, format, dtype, n % 2 == 0, tiling)
    across, down = ceil_div(tokens, tiling.tokens), ceil_div(n, tiling.rows)
    if isinstance(tiling, MmaTiling):
        # One block on every SM, idle or not, leaves each SM room for one block of the next kernel.
        walkers = device.chip.multiprocessors if across == 1 else min(down, 65535)

        def launch_mma(weights: int, x: int, x_stride: int, bias: int, y: int, stream: int) -> None:
            kernel(across, walkers, stream, weights, n, k, x, bias, y, x_stride, tokens)

        return launch_mma

    tiles = across * down
    blocks = (
        tiles * tiling.split
        if tiling.split > 1
        else min(tiles, device.chip.multiprocessors * tiling.resident)
    )

    def launch_wgmma(weights: int, x: int, x_stride: int, bias: int, y: int, stream: int) -> None:
        # TMA checks the stride even of a single row.
        x_map = tensor_map(device, x, 2, tokens, k, x_stride if tokens > 1 else round_up(k, 8), tiling.tokens)
        kernel(blocks, 1, stream, weights, n, k, x, bias, y, x_stride, tokens, x_map)

    return launch_wgmma


def program(format: Format, dtype: str, even_rows: bool, tiling: Tiling) -> Program:
    half = "f16" if dtype == "float16" else "bf16"
    constants = {
        **prepack.layout_constants(format),
        **{name.upper(): value for name, value in tiling._asdict().items()},
        "Activation": CUDA_TYPES[dtype],
        "HALF_PTX": f'"{half}"',
        "EVEN_ROWS": even_rows,
        "SHARED_BYTES": tiling.shared_bytes(format, dtype),
    }
    if isinstance(tiling, MmaTiling):
        return Program("gemm_mma.cu", constants)
    return Program("gemm_wgmma.cu", constants, {"wgmma.cuh": _wgmma_function(tiling.tokens, half)})


@cache
def _kernel(device: Device, format: Format, dtype: str, even_rows: bool, tiling: Tiling) -> Kernel:
    binary = program(format, dtype, even_rows, tiling).binary(device.chip.capability)
    shared_bytes = tiling.shared_bytes(format, dtype)
    if isinstance(tiling, MmaTiling):
        return Kernel(device, binary, "gemm_mma", [_PROBLEM], tiling.threads, shared_bytes, overlap=True)
    return Kernel(
        device,
        binary,
        "gemm_wgmma",
        [_PROBLEM, "128s"],
        tiling.threads,
        shared_bytes,
        tiling.split,
        overlap=True,
    )


def _wgmma_function(tokens: int, half: str) -> str:
    """PTX names every accumulator, so each width of wgmma is its own text."""
    count = tokens // 2
    sums, fragment = (", ".join(f"%{i}" for i in span) for span in (range(count), range(count, count + 4)))
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return f"""
inline void wgmma(float (&sums)[{count}], const u32 (&a)[4], u64 b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.{half}.{half} "
               "{{{sums}}}, {{{fragment}}}, %{count + 4}, 1, 1, 1, 0;"
               : {outputs}
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}"""
