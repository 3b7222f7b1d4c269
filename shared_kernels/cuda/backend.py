"""The `cuda` back end on one device."""

from functools import cache

from shared_kernels.backend import Gemm
from shared_kernels.cuda import prepack
from shared_kernels.cuda.compiler import CUDA_TYPES, Program, format_constants
from shared_kernels.cuda.gemm import CudaGemm
from shared_kernels.dlpack import View
from shared_kernels.formats import WHOLE, Format, Planes, ceil_div
from shared_kernels.gpu import driver
from shared_kernels.gpu.launcher import Kernel

_MATRIX = "Pqq"  # plain.cuh's Matrix and Plain
_PLAIN = 3 * _MATRIX + "ii"
_RUN, _THREADS = 8, 256


class CudaBackend:
    x_alignment = 16

    def __init__(self, index: int) -> None:
        self.device = driver.device(index)

    def quantize(self, format: Format, source: View, out: Planes[View], stream: int) -> None:
        n, k = source.shape
        blocks = ceil_div(out.scales.shape[0] * out.scales.shape[1] * _team(format), _THREADS)
        kernel = _conversion_kernel(self.device, "quantize", format, source.dtype)
        kernel(blocks, 1, stream, *_plain(out, n, k), *_matrix(source))

    def dequantize(self, format: Format, planes: Planes[View], out: View, stream: int) -> None:
        n, k = out.shape
        kernel = _conversion_kernel(self.device, "dequantize", format, out.dtype)
        kernel(ceil_div(n * ceil_div(k, _RUN), _THREADS), 1, stream, *_plain(planes, n, k), *_matrix(out))

    def packed_bytes(self, format: Format, n: int, k: int) -> int:
        return prepack.packed_bytes(format, n, k)

    def pack(self, format: Format, n: int, k: int, planes: Planes[View], out: View, stream: int) -> None:
        kernel = _prepack_kernel(self.device, "pack", format)
        kernel(prepack.record_count(n, k), 1, stream, *_plain(planes, n, k), out.pointer)
        _prepack_kernel(self.device, "separate", format)(1, 1, stream)

    def unpack(self, format: Format, n: int, k: int, packed: View, out: Planes[View], stream: int) -> None:
        kernel = _prepack_kernel(self.device, "unpack", format)
        kernel(prepack.record_count(n, k), 1, stream, *_plain(out, n, k), packed.pointer)

    def gemm(self, format: Format, n: int, k: int, weight: View | Planes[View], dtype: str) -> Gemm:
        assert isinstance(weight, View)
        return CudaGemm(self.device, format, n, k, weight.pointer, dtype)


def conversion_program(format: Format, dtype: str) -> Program:
    constants = {"Float": CUDA_TYPES[dtype], "TEAM": _team(format), "THREADS": _THREADS}
    return Program("quantize.cu", {**format_constants(format), **constants})


def prepack_program(format: Format) -> Program:
    return Program("prepack.cu", prepack.layout_constants(format))


def _team(format: Format) -> int:
    """Threads that quantize one block together."""
    return _THREADS if format.block[1] == WHOLE else min(format.block[1] // _RUN, 32)


@cache
def _conversion_kernel(device: driver.Device, name: str, format: Format, dtype: str) -> Kernel:
    binary = conversion_program(format, dtype).binary(device.capability)
    return Kernel(device, binary, name, [_PLAIN, _MATRIX], _THREADS)


@cache
def _prepack_kernel(device: driver.Device, name: str, format: Format) -> Kernel:
    signature = [] if name == "separate" else [_PLAIN, "P"]
    return Kernel(device, prepack_program(format).binary(device.capability), name, signature, threads=128)


def _matrix(view: View | None) -> tuple[int, ...]:
    return (view.pointer, *view.strides) if view else (0, 0, 0)


def _plain(planes: Planes[View], n: int, k: int) -> tuple[int, ...]:
    return *_matrix(planes.codes), *_matrix(planes.scales), *_matrix(planes.zeros), n, k
