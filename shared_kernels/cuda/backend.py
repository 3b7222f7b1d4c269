"""The `cuda` back end on one device."""

from collections.abc import Callable
from functools import partial
from math import inf

from shared_kernels.backend import Floor, FusedTokens, Gemm, Matrix, QuantizedGemm
from shared_kernels.cuda.conversion import Conversions
from shared_kernels.cuda.dispatch import CudaDispatch
from shared_kernels.cuda.gemm.dense import CudaGemm, multiply_plain
from shared_kernels.cuda.gemm.floor import first_on_floor
from shared_kernels.cuda.gemm.fused import fused_tokens
from shared_kernels.cuda.gemm.kernel import Problem
from shared_kernels.cuda.gemm.mapped import CudaMappedGemm, tile_width
from shared_kernels.cuda.gemm.mma_stream import quantizing_tokens
from shared_kernels.cuda.prepack import CudaPrepack, layout_of
from shared_kernels.dlpack import View
from shared_kernels.epilogue import Gate
from shared_kernels.formats import E4M3, E8M0, FLOAT_DTYPES, Format, QuantTensors, widened
from shared_kernels.gpu import driver
from shared_kernels.mapping import ExpertLoad, MappedGemm


class CudaBackend(Conversions):
    x_alignment = 16

    def __init__(self, index: int) -> None:
        super().__init__(driver.device(index))
        self.prepack, self.dispatch = CudaPrepack(self.device), CudaDispatch(self.device)
        self.has_dense_gate = self.device.chip.capability == 90  # Others need the floor, which cannot gate.

    def gemm(self, matrix: Matrix, weight: QuantTensors[View], dtype: str, out_dtype: str) -> Gemm:
        problem = problem_of(self.device.chip, matrix, dtype, out_dtype)
        assert problem
        return CudaGemm(self.device, problem, weight.codes.pointer)

    def quantized_gemm(
        self, matrix: Matrix, weight: QuantTensors[View], x_format: Format, out_dtype: str
    ) -> QuantizedGemm | None:
        problem = problem_of(self.device.chip, matrix, x_format, out_dtype)
        return problem and CudaGemm(self.device, problem, weight.codes.pointer)

    def plain_gemm(
        self, matrix: Matrix, weight: Callable[[], QuantTensors[View]], out_dtype: str
    ) -> QuantizedGemm | None:
        layout = layout_of(matrix, self.device.chip)
        if not layout.swizzled:
            return None
        problem = Problem(layout, matrix.n, matrix.k, E4M3.name, out_dtype, matrix.activations, plain=True)
        codes, scales, *_ = weight()
        assert scales
        return partial(multiply_plain, self.device, problem, codes, scales.pointer)

    def x_values(self, matrix: Matrix, x_format: Format, out_dtype: str) -> str | Format:
        return x_values(matrix, x_format, out_dtype)

    def quantizing_tokens(self, matrix: Matrix, dtype: str) -> int:
        problem = problem_of(self.device.chip, matrix, dtype, dtype)
        return quantizing_tokens(self.device.chip, problem) if problem and problem.quantizes else 0

    def fused_tokens(self, matrix: Matrix, dtype: str) -> FusedTokens:
        return fused_tokens(self.device.chip, matrix, dtype, self.quantizing_tokens(matrix, dtype))

    def floor(self, matrix: Matrix, weight: QuantTensors[View], dtype: str) -> Floor | None:
        tokens = first_on_floor(self.device.chip, matrix, dtype)
        return Floor(tokens, partial(self.prepack.decode, matrix, weight.codes.pointer)) if tokens else None

    def tile_width(self, matrix: Matrix, x: str | Format, out_dtype: str, load: ExpertLoad) -> int:
        problem = problem_of(self.device.chip, matrix, x, out_dtype)
        assert problem
        return tile_width(self.device.chip, problem._replace(mapped=True), load)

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
    problem = partial(Problem, layout, matrix.n, matrix.k, out_dtype=out_dtype, invariant=matrix.invariant)
    if matrix.gate:
        problem = partial(problem, gate=matrix.gate.curve, gate_limit=matrix.gate.limit)
    if isinstance(x, str) and layout.eight_bit:
        assert matrix.activations and x == out_dtype
        return problem(matrix.activations.element.name, x_format=matrix.activations, quantizes=True)
    if isinstance(x, str):
        return problem(x)
    return problem(x.element.name, x_format=x) if layout.eight_bit or x.element.bits > 8 else None


def x_values(matrix: Matrix, x: Format, out_dtype: str) -> str | Format:
    """Codes take the 16-bit kernels exactly, with their float32 scale applied to the sums."""
    # E8M0 scales need the range of bf16, and weights with one-byte scales decode faster to it.
    byte_scales = x.scale_dtype == E8M0 or matrix.format.scale_dtype not in FLOAT_DTYPES
    return widened(x, "float16" if out_dtype == "float16" and not byte_scales else "bfloat16")
