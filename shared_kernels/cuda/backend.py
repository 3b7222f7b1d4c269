"""The `cuda` back end on one device."""

from functools import cache

from shared_kernels.backend import Gemm
from shared_kernels.cuda.compiler import CUDA_TYPES, Program, format_constants
from shared_kernels.cuda.gemm import CudaGemm
from shared_kernels.cuda.plain import MATRIX, PLAIN, matrix_arguments, plain_arguments
from shared_kernels.cuda.prepack import CudaPrepack
from shared_kernels.dlpack import ITEM_BYTES, View, merged_axes
from shared_kernels.formats import WHOLE, Format, Planes, ceil_div
from shared_kernels.gpu import driver
from shared_kernels.gpu.launcher import Kernel

_RUN, _THREADS, _COPY_AXES = 8, 256, 9


class CudaBackend:
    x_alignment = 16

    def __init__(self, index: int) -> None:
        self.device = driver.device(index)
        self.prepack = CudaPrepack(self.device)

    def quantize(self, format: Format, source: View, out: Planes[View], stream: int) -> None:
        n, k = source.shape
        blocks = ceil_div(n * ceil_div(k, format.block_shape(n, k)[1]) * _team(format), _THREADS)
        kernel = _conversion_kernel(self.device, "quantize", format, source.dtype)
        kernel(blocks, 1, stream, *plain_arguments(out, n, k), *matrix_arguments(source))

    def dequantize(self, format: Format, planes: Planes[View], out: View, stream: int) -> None:
        n, k = out.shape
        kernel = _conversion_kernel(self.device, "dequantize", format, out.dtype)
        kernel(
            ceil_div(n * ceil_div(k, _RUN), _THREADS),
            1,
            stream,
            *plain_arguments(planes, n, k),
            *matrix_arguments(out),
        )

    def copy(self, source: View, out: View, stream: int) -> None:
        axes = merged_axes(source.shape, source.strides)
        if len(axes) > _COPY_AXES:
            raise ValueError(f"a tensor with {len(axes)} separately strided axes must be made contiguous")
        lengths, strides = zip(*reversed(axes), *[(1, 0)] * (_COPY_AXES - len(axes)), strict=True)
        rows, columns = out.shape
        kernel = _copy_kernel(self.device, ITEM_BYTES[source.dtype])
        arguments = source.pointer, *lengths, *strides, out.pointer, out.strides[0], rows, columns
        kernel(ceil_div(rows * columns, _THREADS), 1, stream, *arguments)

    def gemm(self, format: Format, n: int, k: int, weight: Planes[View], dtype: str) -> Gemm:
        return CudaGemm(self.device, format, n, k, weight.codes.pointer, dtype)


def conversion_program(format: Format, dtype: str) -> Program:
    constants = {"Float": CUDA_TYPES[dtype], "TEAM": _team(format), "THREADS": _THREADS}
    return Program("quantize.cu", {**format_constants(format), **constants})


def copy_program(item_bytes: int) -> Program:
    return Program("copy.cu", {"Item": f"u{8 * item_bytes}", "AXES": _COPY_AXES})


def _team(format: Format) -> int:
    """Threads that quantize one block together."""
    return _THREADS if format.block[1] == WHOLE else min(format.block[1] // _RUN, 32)


@cache
def _conversion_kernel(device: driver.Device, name: str, format: Format, dtype: str) -> Kernel:
    binary = conversion_program(format, dtype).binary(device.chip.capability)
    return Kernel(device, binary, name, [PLAIN, MATRIX], _THREADS)


@cache
def _copy_kernel(device: driver.Device, item_bytes: int) -> Kernel:
    signature = [f"P{2 * _COPY_AXES}q", "P", "q", "q", "q"]
    return Kernel(
        device, copy_program(item_bytes).binary(device.chip.capability), "copy", signature, _THREADS
    )
