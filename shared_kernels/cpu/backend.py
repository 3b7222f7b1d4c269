"""The `cpu` back end: the kernels of this package behind the interface that all back ends share."""

import numpy as np

from shared_kernels import cpu
from shared_kernels.backend import Gemm
from shared_kernels.dlpack import CPU, View
from shared_kernels.formats import Format, Planes


class CpuBackend:
    x_alignment = 1
    prepack = None

    def quantize(self, format: Format, source: View, out: Planes[View], stream: int) -> None:
        cpu.quantize(format, source.numpy(), out.map(View.numpy))

    def dequantize(self, format: Format, planes: Planes[View], out: View, stream: int) -> None:
        cpu.dequantize(format, planes.map(View.numpy), out.numpy())

    def copy(self, source: View, out: View, stream: int) -> None:
        np.copyto(out.numpy(), source.numpy().reshape(out.shape))

    def gemm(self, format: Format, n: int, k: int, weight: Planes[View], dtype: str) -> Gemm:
        planes = weight.map(View.numpy)

        def array(pointer: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
            return View(pointer, (CPU, 0), dtype, shape, strides).numpy()

        def multiply(x: int, tokens: int, x_stride: int, bias: int, y: int, stream: int) -> None:
            bias_array = array(bias, (n,), (1,)) if bias else None
            cpu.gemm(
                format,
                planes,
                array(x, (tokens, k), (x_stride, 1)),
                bias_array,
                array(y, (tokens, n), (n, 1)),
            )

        return multiply
