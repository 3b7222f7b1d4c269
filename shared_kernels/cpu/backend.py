"""The `cpu` back end: the kernels of this package behind the interface that all back ends share."""

import numpy as np

from shared_kernels import cpu
from shared_kernels.backend import Backend, Gemm, Given, Matrix
from shared_kernels.cpu.mapped import CpuMappedGemm, joined
from shared_kernels.dlpack import CPU, View
from shared_kernels.epilogue import Gate
from shared_kernels.formats import Format, QuantTensors
from shared_kernels.mapping import ExpertLoad, MappedGemm


class CpuBackend(Backend):
    x_alignment = 1
    has_dense_gate = True
    prepack = None
    dispatch = None

    def quantize(
        self,
        format: Format,
        source: View,
        out: QuantTensors[View],
        stream: int,
        given: Given = "nothing",
        eps: float = 0.0,
        scratch: int = 0,
    ) -> None:
        cpu.quantize(format, source.numpy(), out.map(View.numpy), given=given, eps=eps)

    def dequantize(self, format: Format, tensors: QuantTensors[View], out: View, stream: int) -> None:
        cpu.dequantize(format, tensors.map(View.numpy), out.numpy())

    def copy(self, source: View, out: View, stream: int) -> None:
        np.copyto(out.numpy(), source.numpy().reshape(out.shape))

    def gemm(self, matrix: Matrix, weight: QuantTensors[View], dtype: str, out_dtype: str) -> Gemm:
        format, n, k = matrix[:3]
        tensors = weight.map(View.numpy)

        def multiply(x: int, tokens: int, x_stride: int, bias: int, y: int, stream: int) -> None:
            inputs = View(x, (CPU, 0), dtype, (tokens, k), (x_stride, 1)).numpy()
            biases = View(bias, (CPU, 0), out_dtype, (n,), (1,)).numpy() if bias else None
            out = View(y, (CPU, 0), out_dtype, (tokens, matrix.outputs), (matrix.outputs, 1)).numpy()
            sums = np.empty((tokens, n), np.float32) if matrix.gate else out
            cpu.gemm(format, tensors, inputs, biases, sums, matrix.invariant)
            if matrix.gate:
                with np.errstate(all="ignore"):
                    out[:] = joined(matrix.gate, sums)

        return multiply

    def quantized_gemm(
        self, matrix: Matrix, weight: QuantTensors[View], x_format: Format, out_dtype: str
    ) -> None:
        """Decoding the activations costs little beside the product."""

    def tile_width(self, matrix: Matrix, x: str | Format, out_dtype: str, load: ExpertLoad) -> int:
        """Any will do, as an expert's tiles are multiplied together."""
        return 16

    def mapped_gemm(
        self,
        matrix: Matrix,
        experts: tuple[QuantTensors[View], QuantTensors[View]],
        x: str | Format,
        out_dtype: str,
        gate: Gate | None,
    ) -> MappedGemm | None:
        return None if isinstance(x, Format) else CpuMappedGemm(matrix, experts, out_dtype, gate)
