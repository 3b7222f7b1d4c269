"""The `triton` back end on one device. It can be imported without Triton."""

from functools import cached_property, partial

from shared_kernels.backend import (
    SCRATCH_FLOATS,
    Floor,
    Given,
    MappingBackend,
    Matrix,
    QuantizedGemm,
    Quantizer,
    Values,
)
from shared_kernels.dlpack import ITEM_BYTES, View, merged_axes
from shared_kernels.epilogue import Gate
from shared_kernels.formats import WHOLE, Format, QuantTensors, ceil_div
from shared_kernels.mapping import ExpertLoad, MappedGemm
from shared_kernels.triton import programs
from shared_kernels.triton.codec import Rule, block_rule, outer_rule
from shared_kernels.triton.device import device
from shared_kernels.triton.dispatch import TritonDispatch
from shared_kernels.triton.floor import first_on_floor
from shared_kernels.triton.gemm import Problem, TritonGemm, TritonMappedGemm, x_values
from shared_kernels.triton.operands import SPAN, is_aligned, quantized, strided
from shared_kernels.triton.prepack import TritonPrepack
from shared_kernels.triton.probe import rejection

__all__ = ["TritonBackend", "rejection"]

_ONE_BLOCK = (WHOLE, WHOLE)


class TritonBackend(MappingBackend):
    x_alignment = 16

    def __init__(self, platform: str, index: int) -> None:
        self._device = device(platform, index)
        self._launch = self._device.launch

    @cached_property
    def prepack(self) -> TritonPrepack:
        return TritonPrepack(self._device, self.copy)

    @cached_property
    def dispatch(self) -> TritonDispatch:
        return TritonDispatch(self._device)

    def quantize(
        self,
        format: Format,
        source: View,
        out: QuantTensors[View],
        stream: int,
        given: Given = "nothing",
        eps: float = 0.0,
        scratch: int = 0,
        values: Values | None = None,
    ) -> None:
        """With `values`, it fills those and not the codes."""
        (n, k), rule = source.shape, block_rule(format)
        if given == "nothing" and out.outer:
            whole = Format(format.element, _ONE_BLOCK, "float32")
            outer = out._replace(scales=out.outer._replace(shape=(1, 1), strides=(0, 0)))
            self._find_scales(whole, outer_rule(format), source, outer, None, stream, eps, scratch)
        if given != "scales":
            at_once = programs.finishes_at_once(format, bool(values))
            self._find_scales(format, rule, source, out, values if at_once else None, stream, eps, scratch)
            if at_once:
                return
        program = programs.find_codes(
            format, rule, source.dtype, _are_aligned(source, out, values), _kind(values)
        )
        self._launch(program, _tiles(n, k), stream, *_operands(source, out, values))

    def quantizer(
        self,
        format: Format,
        source: View,
        out: QuantTensors[View],
        given: Given,
        values: Values | None = None,
    ) -> Quantizer:
        def quantize(
            source_at: int, codes: int, scales: int, outer: int, values_at: int, scratch: int, stream: int
        ) -> None:
            placed = zip(out, (codes, scales, 0, outer), strict=True)
            tensors: QuantTensors[View] = QuantTensors._make(
                view and view._replace(pointer=at) for view, at in placed
            )
            room = values and values._replace(view=values.view._replace(pointer=values_at))
            self.quantize(
                format, source._replace(pointer=source_at), tensors, stream, given, 0.0, scratch, room
            )

        return quantize

    def dequantize(self, format: Format, tensors: QuantTensors[View], out: View, stream: int) -> None:
        n, k = out.shape
        aligned = is_aligned(tensors.codes, k) and is_aligned(out, k)
        program = programs.dequantize(format, out.dtype, aligned, bool(tensors.scales))
        self._launch(program, _tiles(n, k), stream, *quantized(tensors, n, k), *strided(out))

    def copy(self, source: View, out: View, stream: int) -> None:
        lengths, strides = zip(*reversed(merged_axes(source.shape, source.strides) or [(1, 0)]), strict=True)
        rows, columns = out.shape
        program = programs.copy(ITEM_BYTES[source.dtype], len(lengths))
        arguments = source.pointer, *lengths, *strides, *strided(out), columns, rows * columns
        self._launch(program, ceil_div(rows * columns, programs.ITEMS), stream, *arguments)

    def gemm(
        self, matrix: Matrix, weight: QuantTensors[View], dtype: str | Format, out_dtype: str
    ) -> TritonGemm:
        problem = self._problem(matrix, dtype, out_dtype)
        tensors = self.prepack.tensors_in(weight.codes, matrix)
        return TritonGemm(self._device, problem, tensors, matrix.n, matrix.k)

    def quantized_gemm(
        self, matrix: Matrix, weight: QuantTensors[View], x_format: Format, out_dtype: str
    ) -> QuantizedGemm | None:
        return self.gemm(matrix, weight, x_format, out_dtype) if self._takes(matrix, x_format) else None

    def x_values(self, matrix: Matrix, x_format: Format, out_dtype: str) -> str | Format:
        return x_values(matrix.format, x_format)

    def floor(self, matrix: Matrix, weight: QuantTensors[View], dtype: str) -> Floor | None:
        """The framework's float32 matmul may round its operands, and weights in rows cost no decoding."""
        if dtype == "float32" or self.prepack.in_rows(matrix):
            return None
        has_cores = self._problem(matrix, dtype, dtype).dot == dtype
        tokens = first_on_floor(matrix.activations, has_cores, self._device.flops_per_byte)
        return Floor(tokens, partial(self._decode, matrix, weight.codes))

    def _decode(self, matrix: Matrix, packed: View, first_row: int, out: View, stream: int) -> None:
        (format, n, k), rows = matrix[:3], out.shape[0]
        program = programs.dequantize_packed(format, out.dtype, is_aligned(out, k))
        grid = ceil_div(rows, program.constants["HEIGHT"]) * ceil_div(k, SPAN)
        self._launch(
            program,
            grid,
            stream,
            *quantized(self.prepack.tensors_in(packed, matrix), n, k),
            first_row,
            rows,
            *strided(out),
        )

    def tile_width(self, matrix: Matrix, x: str | Format, out_dtype: str, load: ExpertLoad) -> int:
        tiles = self._problem(matrix, x, out_dtype).tiles
        share = max(load.counts) if load.counts else load.slots / load.experts
        return next((tile.tokens for tile in tiles if share <= 0.75 * tile.tokens), tiles[-1].tokens)

    def mapped_gemm(
        self,
        matrix: Matrix,
        experts: tuple[QuantTensors[View], QuantTensors[View]],
        x: str | Format,
        out_dtype: str,
        gate: Gate | None,
    ) -> MappedGemm | None:
        if not self._takes(matrix, x):
            return None
        (n, k), (first, second) = matrix[1:3], (expert.codes for expert in experts)
        problem = self._problem(matrix._replace(n=n // 2) if gate else matrix, x, out_dtype)
        tensors = self.prepack.tensors_in(first, matrix)
        return TritonMappedGemm(self._device, problem, tensors, n, k, second.pointer - first.pointer, gate)

    def _takes(self, matrix: Matrix, x: str | Format) -> bool:
        """Codes in rows take only codes, and all other weights only floats."""
        is_float = isinstance(x, str) or x.element.bits > 8
        takes_codes = matrix.format.element.bits <= 8 and self.prepack.in_rows(matrix)
        assert not (is_float and takes_codes), "this prepack serves quantized activations only"
        return is_float or takes_codes

    def _problem(self, matrix: Matrix, x: str | Format, out_dtype: str) -> Problem:
        problem = Problem.of(self._device.target, matrix.format, x, out_dtype, matrix.n, matrix.k)
        return problem._replace(invariant=matrix.invariant)

    def _find_scales(
        self,
        format: Format,
        rule: Rule,
        source: View,
        out: QuantTensors[View],
        values: Values | None,
        stream: int,
        eps: float,
        scratch: int,
    ) -> None:
        if format.block == _ONE_BLOCK and scratch:
            source = self._find_extremes(source, stream, scratch)
        n, k = source.shape
        height, width = format.block_shape(n, k)
        # Extremes are too few to deserve a variant of their own.
        aligned = source.pointer != scratch and _are_aligned(source, out, values)
        program = programs.find_scales(format, rule, source.dtype, aligned, _kind(values))
        grid = ceil_div(n, height) * ceil_div(k, width * program.constants["BLOCKS"])
        self._launch(program, grid, stream, *_operands(source, out, values), eps)

    def _find_extremes(self, source: View, stream: int, scratch: int) -> View:
        """A short row with the same range as `source`. It takes the whole device to read a large block."""
        n, k = source.shape
        grid = min(_tiles(n, k), SCRATCH_FLOATS // 2)
        program = programs.find_extremes(source.dtype, is_aligned(source, k))
        self._launch(program, grid, stream, *strided(source), n, k, scratch)
        return View(scratch, source.device, "float32", (1, 2 * grid), (0, 1))


def _are_aligned(source: View, out: QuantTensors[View], values: Values | None) -> bool:
    return all(
        is_aligned(view, source.shape[1]) for view in (source, out.codes, values and values.view) if view
    )


def _kind(values: Values | None) -> programs.ValuesKind | None:
    return values and programs.ValuesKind(values.view.dtype, values.scaled)


def _operands(source: View, out: QuantTensors[View], values: Values | None) -> tuple[int, ...]:
    return *strided(source), *quantized(out, *source.shape), *strided(values and values.view)


def _tiles(n: int, k: int) -> int:
    return ceil_div(n, programs.TILE["HEIGHT"]) * ceil_div(k, programs.TILE["WIDTH"])
