"""The `cuda` back end on one device."""

from shared_kernels.backend import Gemm, Matrix, QuantizedGemm
from shared_kernels.cuda.conversion import Conversions
from shared_kernels.cuda.gemm import CudaGemm
from shared_kernels.cuda.prepack import CudaPrepack, layout_of
from shared_kernels.cuda.tiling import Problem
from shared_kernels.dlpack import View
from shared_kernels.formats import Format, Planes
from shared_kernels.gpu import driver


class CudaBackend(Conversions):
    x_alignment = 16

    def __init__(self, index: int) -> None:
        super().__init__(driver.device(index))
        self.prepack = CudaPrepack(self.device)

    def gemm(self, matrix: Matrix, weight: Planes[View], dtype: str, out_dtype: str) -> Gemm:
        layout = layout_of(matrix, self.device.chip)
        assert not layout.eight_bit, "this prepack serves quantized activations only"
        return CudaGemm(
            self.device, Problem(layout, matrix.n, matrix.k, dtype, out_dtype), weight.codes.pointer
        )

    def quantized_gemm(
        self, matrix: Matrix, weight: Planes[View], x_format: Format, out_dtype: str
    ) -> QuantizedGemm | None:
        layout = layout_of(matrix, self.device.chip)
        if not layout.eight_bit:
            return None
        problem = Problem(layout, matrix.n, matrix.k, x_format.element.name, out_dtype, x_format)
        return CudaGemm(self.device, problem, weight.codes.pointer)
