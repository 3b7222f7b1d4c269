"""The `triton` back end on one device. It reads the plain layout, and can be imported without Triton."""

import os
from collections.abc import Callable
from functools import partial

from shared_kernels.backend import SCRATCH_FLOATS, Backend, Gemm, Given, Matrix, QuantizedGemm
from shared_kernels.dlpack import ITEM_BYTES, View, merged_axes
from shared_kernels.epilogue import Gate
from shared_kernels.formats import WHOLE, Format, QuantTensors, ceil_div
from shared_kernels.mapping import ExpertLoad, MappedGemm, Tiles
from shared_kernels.triton import programs
from shared_kernels.triton.codec import Rule, block_rule, outer_rule
from shared_kernels.triton.device import device
from shared_kernels.triton.operands import distances, is_aligned, quantized, strided
from shared_kernels.triton.probe import rejection

__all__ = ["TritonBackend", "rejection"]

_ONE_BLOCK = (WHOLE, WHOLE)


class TritonBackend(Backend):
    """`ptx` allows inline assembly on NVIDIA. By default it does, unless QLAYERS_TRITON_PTX is 0."""

    x_alignment = 16
    prepack = None
    dispatch = None

    def __init__(self, platform: str, index: int, *, ptx: bool | None = None) -> None:
        if ptx and platform != "gpu":
            raise ValueError(f"PTX runs only on NVIDIA GPUs, not on {platform!r}")
        if ptx is None:
            ptx = os.environ.get("QLAYERS_TRITON_PTX") != "0"
        gpu = device(platform, index)
        self._launch, self._ptx = gpu.launch, gpu.target.capability if ptx else 0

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
        (n, k), rule = source.shape, block_rule(format)
        if given == "nothing" and out.outer:
            whole = Format(format.element, _ONE_BLOCK, "float32")
            outer = out._replace(scales=out.outer._replace(shape=(1, 1), strides=(0, 0)))
            self._find_scales(whole, outer_rule(format), source, outer, stream, eps, scratch)
        if given != "scales":
            self._find_scales(format, rule, source, out, stream, eps, scratch)
        program = programs.find_codes(
            format, rule, source.dtype, is_aligned(source, k) and is_aligned(out.codes, k)
        )
        self._launch(program, _tiles(n, k), stream, *strided(source), *quantized(out, n, k))

    def dequantize(self, format: Format, tensors: QuantTensors[View], out: View, stream: int) -> None:
        n, k = out.shape
        aligned = is_aligned(tensors.codes, k) and is_aligned(out, k)
        program = programs.dequantize(format, out.dtype, aligned, self._ptx)
        self._launch(program, _tiles(n, k), stream, *quantized(tensors, n, k), *strided(out))

    def copy(self, source: View, out: View, stream: int) -> None:
        lengths, strides = zip(*reversed(merged_axes(source.shape, source.strides) or [(1, 0)]), strict=True)
        rows, columns = out.shape
        program = programs.copy(ITEM_BYTES[source.dtype], len(lengths))
        arguments = source.pointer, *lengths, *strides, *strided(out), columns, rows * columns
        self._launch(program, ceil_div(rows * columns, programs.ITEMS), stream, *arguments)

    def gemm(self, matrix: Matrix, weight: QuantTensors[View], dtype: str, out_dtype: str) -> Gemm:
        product = self._bind(matrix, weight, dtype, out_dtype)

        def multiply(x: int, tokens: int, x_stride: int, bias: int, y: int, stream: int) -> None:
            product((x, x_stride, 1), tokens, bias, y, stream)

        return multiply

    def quantized_gemm(
        self, matrix: Matrix, weight: QuantTensors[View], x_format: Format, out_dtype: str
    ) -> QuantizedGemm | None:
        if not programs.takes_codes(matrix.format, x_format):
            return None
        product = self._bind(matrix, weight, x_format, out_dtype)
        no_zeros_or_outer = 0, 0, 0, 0, 0

        def multiply(
            x: int, tokens: int, x_stride: int, bias: int, y: int, stream: int, scales: int, stride: int
        ) -> None:
            operand = x, x_stride, scales, 1, stride, *no_zeros_or_outer, tokens, matrix.k
            product(operand, tokens, bias, y, stream)

        return multiply

    def tile_width(self, matrix: Matrix, x: str | Format, out_dtype: str, load: ExpertLoad) -> int:
        widths = [
            tile.tokens for tile in programs.gemm_tiles(matrix.format, x if isinstance(x, str) else out_dtype)
        ]
        share = max(load.counts) if load.counts else load.slots / load.experts
        return next((width for width in widths if share <= 2 * width), widths[-1])

    def mapped_gemm(
        self,
        matrix: Matrix,
        experts: tuple[QuantTensors[View], QuantTensors[View]],
        x: str | Format,
        out_dtype: str,
        gate: Gate | None,
    ) -> MappedGemm | None:
        format, n, k = matrix[:3]
        if isinstance(x, Format) and not programs.takes_codes(format, x):
            return None
        aligned = all(is_aligned(expert.codes, k) for expert in experts)
        weight_fields = *quantized(experts[0], n, k), *distances(*experts)
        curve, limit = (gate.curve, gate.limit) if gate else (None, 0.0)
        variant = partial(programs.mapped_gemm, format, x, out_dtype, curve)

        def multiply(
            x: QuantTensors[View],
            tiles: Tiles,
            fanout: int,
            factors: int,
            biases: tuple[int, int],
            y: int,
            stream: int,
        ) -> None:
            program, tokens = variant(tiles.width, aligned, self._ptx), x.codes.shape[0]
            x_fields = quantized(x, tokens, k) if x.scales else strided(x.codes)
            mapping = *tiles[:3], fanout, factors, biases[0], biases[1] - biases[0]
            grid = tiles.capacity * ceil_div(n, program.constants["OUTPUTS"])
            self._launch(program, grid, stream, *x_fields, tokens, *mapping, limit, y, *weight_fields)

        return multiply

    def _bind(
        self, matrix: Matrix, weight: QuantTensors[View], x: str | Format, out_dtype: str
    ) -> Callable[[tuple[int, ...], int, int, int, int], None]:
        format, n, k = matrix[:3]
        tiles, aligned = programs.gemm_tiles(format, x), is_aligned(weight.codes, k)
        variants = {tile: programs.gemm(format, x, out_dtype, tile, aligned, self._ptx) for tile in tiles}
        weight_fields = quantized(weight, n, k)

        def product(x_fields: tuple[int, ...], tokens: int, bias: int, y: int, stream: int) -> None:
            # A tile is outgrown once several of them would each decode the same weights.
            tile = next((tile for tile in tiles if tokens <= 4 * tile.tokens), tiles[-1])
            grid = ceil_div(tokens, tile.tokens) * ceil_div(n, tile.outputs)
            self._launch(variants[tile], grid, stream, *x_fields, tokens, bias, bias != 0, y, *weight_fields)

        return product

    def _find_scales(
        self,
        format: Format,
        rule: Rule,
        source: View,
        out: QuantTensors[View],
        stream: int,
        eps: float,
        scratch: int,
    ) -> None:
        if format.block == _ONE_BLOCK and scratch:
            source = self._find_extremes(source, stream, scratch)
        n, k = source.shape
        height, width = format.block_shape(n, k)
        # Extremes are too few to deserve a variant of their own.
        aligned = source.pointer != scratch and is_aligned(source, k) and is_aligned(out.codes, k)
        program = programs.find_scales(format, rule, source.dtype, aligned)
        grid = ceil_div(ceil_div(n, height) * ceil_div(k, width), program.constants["BLOCKS"])
        self._launch(program, grid, stream, *strided(source), *quantized(out, n, k), height, width, eps)

    def _find_extremes(self, source: View, stream: int, scratch: int) -> View:
        """A short row with the same range as `source`. It takes the whole device to read a large block."""
        n, k = source.shape
        grid = min(_tiles(n, k), SCRATCH_FLOATS // 2)
        program = programs.find_extremes(source.dtype, is_aligned(source, k))
        self._launch(program, grid, stream, *strided(source), n, k, scratch)
        return View(scratch, source.device, "float32", (1, 2 * grid), (0, 1))


def _tiles(n: int, k: int) -> int:
    return ceil_div(n, programs.TILE["HEIGHT"]) * ceil_div(k, programs.TILE["WIDTH"])
