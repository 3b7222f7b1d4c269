"""The `cuda` back end on one device."""

from math import inf

from shared_kernels.backend import Gemm, Matrix, QuantizedGemm
from shared_kernels.cuda.conversion import Conversions
from shared_kernels.cuda.dispatch import CudaDispatch
from shared_kernels.cuda.gemm.dense import CudaGemm
from shared_kernels.cuda.gemm.kernel import Problem
from shared_kernels.cuda.gemm.mapped import CudaMappedGemm, tile_width
from shared_kernels.cuda.prepack import CudaPrepack, layout_of
from shared_kernels.dlpack import View
from shared_kernels.epilogue import Gate
from shared_kernels.formats import Format, QuantTensors, exact_dtype
from shared_kernels.gpu import driver
from shared_kernels.mapping import ExpertLoad, MappedGemm


class CudaBackend(Conversions):
    x_alignment = 16

    def __init__(self, index: int) -> None:
        super().__init__(driver.device(index))
        self.prepack, self.dispatch = CudaPrepack(self.device), CudaDispatch(self.device)

    def gemm(self, matrix: Matrix, weight: QuantTensors[View], dtype: str, out_dtype: str) -> Gemm:
        problem = problem_of(self.device.chip, matrix, dtype, out_dtype)
        assert problem
        return CudaGemm(self.device, problem, weight.codes.pointer)

    def quantized_gemm(
        self, matrix: Matrix, weight: QuantTensors[View], x_format: Format, out_dtype: str
    ) -> QuantizedGemm | None:
        problem = problem_of(self.device.chip, matrix, x_format, out_dtype)
        return problem and CudaGemm(self.device, problem, weight.codes.pointer)

    def tile_width(self, matrix: Matrix, dtype: str, load: ExpertLoad) -> int:
        chip, x = self.device.chip, matrix.activations
        problem = problem_of(chip, matrix, x or dtype, dtype)
        if x and not problem:
            problem = problem_of(chip, matrix, exact_dtype(x), dtype)
        assert problem
        return tile_width(chip, problem._replace(mapped=True), load)

    def mapped_gemm(
        self,
        matrix: Matrix,
        experts: tuple[QuantTensors[View], QuantTensors[View]],
        x: str | Format,
        out_dtype: str,
        gate: Gate | None,
    ) -> MappedGemm | None:
        if not (problem := problem_of(self.device.chip, matrix, x, out_dtype)):
            return None
        problem = problem._replace(mapped=True, gate=gate.curve if gate else None)
        first, second = (expert.codes.pointer for expert in experts)
        return CudaMappedGemm(self.device, problem, (first, second), gate.limit if gate else inf)


def problem_of(chip: driver.Chip, matrix: Matrix, x: str | Format, out_dtype: str) -> Problem | None:
    """None where quantized activations must be decoded first."""
    layout = layout_of(matrix, chip)
    if isinstance(x, str):
        assert not layout.eight_bit, "this prepack serves quantized activations only"
        return Problem(layout, matrix.n, matrix.k, x, out_dtype)
    return Problem(layout, matrix.n, matrix.k, x.element.name, out_dtype, x) if layout.eight_bit else None
