"""How each product is tiled and multiplied, and its launches."""

from dataclasses import dataclass
from functools import cache, lru_cache
from math import gcd
from typing import NamedTuple

from shared_kernels.backend import Scratch
from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.epilogue import Curve, Gate
from shared_kernels.formats import (
    E2M1,
    E4M3,
    E8M0,
    WHOLE,
    Format,
    QuantTensors,
    ceil_div,
    unquantized_format,
    widened,
)
from shared_kernels.mapping import Tiles
from shared_kernels.triton import programs
from shared_kernels.triton.codec import Codec, codec
from shared_kernels.triton.compiler import Program, Target
from shared_kernels.triton.device import Device
from shared_kernels.triton.operands import (
    POINTERS,
    SPAN,
    TILES,
    Mapping,
    packed_type,
    quantized,
    quantized_type,
)

_SHORTEST_STEP = 32  # a 16-bit dot of 16 unpacked nibbles gives wrong sums on Triton 3.6
_SHORT_NAMES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    E4M3.name: "fp8e4nv",
    "int8": "int8",
}
_SPLITS = 1, 2, 3, 4, 6, 8
_SHORTEST_SPLIT, _SHORT_K = 6 * SPAN, 16 * SPAN


class Tile(NamedTuple):
    tokens: int
    outputs: int
    warps: int
    stages: int
    programs: int = 400  # K is split up to this many, which a large device runs all at once.


_TENSOR_CORE_TILES = (
    Tile(16, 64, 4, 4),
    Tile(32, 64, 4, 4),
    Tile(64, 64, 4, 3),
    Tile(128, 128, 8, 3, 132),
)
# Fresh sums double a tile's registers, so a lower one leaves an SM room for two.
_FP8_TILES = (*_TENSOR_CORE_TILES[:-1], Tile(128, 64, 4, 4, 264))
# Gathered rows cost more to fetch, so twice as many outputs share them.
_GATHERING_FP8_TILE = Tile(128, 128, 16, 4)
_FLOAT32_TILES = (Tile(16, 32, 4, 1), Tile(32, 32, 4, 1))


@dataclass(frozen=True)
class Plan:
    """The constants of a product's kernel.

    It loads a `span` of K at a time, and multiplies it in steps. Unless it scales first, a step lies within
    one block of each side, so the dot sees exact codes, and the scales multiply its result in float32.
    """

    x: Codec
    x_scaled: bool
    weight: Codec
    dot: str  # the dtype of its operands
    work: str  # the dtype that they are decoded in
    scale_first: bool
    rounds: bool  # Scaling first may round each weight once.
    wgmma_from_registers: bool
    tokens: int
    outputs: int
    threads: int
    stages: int
    span: int
    step: int
    run: int  # the columns that each loaded scale or zero point serves


def _common_width(format: Format) -> int:
    """How much of a span always lies within one block."""
    return SPAN if format.block[1] == WHOLE else gcd(format.block[1], SPAN)


def x_values(weight: Format, x: Format) -> str | Format:
    """Activations are decoded once, as they are quantized, to floats that hold them exactly."""
    if _common_width(x) < _SHORTEST_STEP and x.scale_dtype == "float32":
        return "float32"
    return widened(x, "bfloat16" if E8M0 in (x.scale_dtype, weight.scale_dtype) else "float16")


class Problem(NamedTuple):
    target: Target
    format: Format
    x: Format  # of floats, or of the weight's own 8-bit codes
    x_scaled: bool
    out_dtype: str
    n_aligned: bool  # y's width is a multiple of 16
    k_aligned: bool  # x's rows are whole vectors
    invariant: bool = False

    @staticmethod
    def of(target: Target, format: Format, x: str | Format, out_dtype: str, n: int, k: int) -> "Problem":
        inputs = unquantized_format(x) if isinstance(x, str) else x
        return Problem(
            target, format, inputs, inputs is x, out_dtype, n % 16 == 0, k * inputs.element.bits % 128 == 0
        )

    @property
    def dot(self) -> str:
        """Triton leaves the tensor cores of NVIDIA GPUs before sm_80 unused."""
        steps_fit = _common_width(self.format) >= _SHORTEST_STEP or self._scaled_is_exact("float16")
        return self.x.element.name if steps_fit and not 0 < self.target.capability < 80 else "float32"

    @property
    def tiles(self) -> tuple[Tile, ...]:
        """From the smallest to the largest. Tiles of another size may take other instructions."""
        if self.invariant:
            return (_FLOAT32_TILES[-1] if self.dot == "float32" else _TENSOR_CORE_TILES[2],)
        if self.x.element == E4M3:
            return _FP8_TILES
        return _FLOAT32_TILES if self.dot == "float32" else _TENSOR_CORE_TILES

    def plan(self, tile: Tile) -> Plan:
        format, dot, width = self.format, self.dot, _common_width(self.format)
        rounds = (
            width < SPAN and format.scale_dtype == dot == self.out_dtype != "float32" and not self.x_scaled
        )
        scale_first = rounds or (width < SPAN and self._scaled_is_exact(dot))
        work = "float32" if dot == "bfloat16" and not self.target.capability else dot
        span = SPAN if format.element.bits <= 8 else 1024 // max(format.element.bits, self.x.element.bits)
        step = min(span, _common_width(self.x), SPAN if scale_first else width)
        step = min(step, _SHORTEST_STEP) if dot == "float32" else step
        # On NVIDIA, Triton prefetches a tile only if it has a word for each thread.
        item_bytes = 1 if format.zero_point else ITEM_BYTES.get(format.scale_dtype, 1)
        run = min(width, tile.outputs * item_bytes // tile.warps) if self.target.capability else width
        stage_bytes = (
            span * (tile.tokens * self.x.element.bits + tile.outputs * (format.element.bits + 2)) // 8
        )
        deepest = self.target.shared_bytes // stage_bytes if self.target.capability >= 80 else 2
        stages = min(tile.stages, max(deepest, 2))
        numbers = tile.tokens, tile.outputs, tile.warps * self.target.lanes, stages, span, step, run
        return Plan(
            codec(self.x),
            self.x_scaled,
            codec(format),
            _SHORT_NAMES[dot],
            _SHORT_NAMES[work],
            scale_first,
            rounds,
            self.target.capability == 90 and format.element.bits <= 8 < self.x.element.bits,
            *numbers,
        )

    def _scaled_is_exact(self, dtype: str) -> bool:
        format = self.format
        nvfp4 = format.element == E2M1 and format.scale_dtype == E4M3.name
        return nvfp4 or dtype == "float32" or (dtype == "bfloat16" and format.scale_dtype == E8M0)


def _program(problem: Problem, tile: Tile, kernel: str, types: tuple, **constants: object) -> Program:
    plan, columns = problem.plan(tile), f"i32:{128 // problem.x.element.bits}" if problem.k_aligned else "i32"
    x = quantized_type(problem.x, True)._replace(columns=columns)
    weight = packed_type(problem.format)._replace(
        rows="i32:16" if problem.n_aligned else "i32", columns=columns
    )
    contracts = not problem.invariant  # The dense and the mapped kernel would not do so in the same places.
    constants = {"PLAN": plan, **constants}
    return Program(kernel, (x, weight, *types), constants, tile.warps, plan.stages, contracts)


@cache
def dense_program(problem: Problem, tile: Tile) -> Program:
    return _program(
        problem, tile, "gemm.gemm", ("i64", POINTERS[problem.out_dtype] + ":16", "*fp32:16", "i32")
    )


@cache
def mapped_program(problem: Problem, width: int, gate: Curve | None) -> Program:
    tile = next((tile for tile in problem.tiles if width <= tile.tokens), problem.tiles[-1])
    mapping, y = Mapping("i32", "i64", "i64", "i64", "i64:16"), POINTERS[problem.out_dtype] + ":16"
    types = TILES, mapping, "fp32", y, "i32:16" if problem.n_aligned else "i32"
    if tile == _FP8_TILES[-1]:
        tile = _GATHERING_FP8_TILE
    # K is never split here, so narrow strips have to fill the device.
    tile = tile._replace(tokens=width, outputs=min(tile.outputs, 16 * tile.warps))
    return _program(problem, tile, "gemm.mapped_gemm", types, GATE=gate)


@lru_cache(maxsize=4096)
def _tiling(problem: Problem, tokens: int, n: int, k: int) -> tuple[Program, int, int]:
    """The program, how many tiles there are, and into how many parts K is split."""
    tile = next((tile for tile in problem.tiles if tokens <= tile.tokens), problem.tiles[-1])
    down, across = ceil_div(tokens, tile.tokens), ceil_div(n, tile.outputs)
    count = across << (down - 1).bit_length()  # Rounded up, so that a warm-up meets every number of parts.
    # Adding the parts takes a launch, which a short K does not earn back.
    is_whole = problem.invariant or (k <= _SHORT_K and 4 * count >= tile.programs)
    most = 1 if is_whole else max(min(tile.programs // count, k // _SHORTEST_SPLIT), 1)
    return dense_program(problem, tile), down * across, max(splits for splits in _SPLITS if splits <= most)


class TritonGemm:
    """A Gemm or a QuantizedGemm, which needs scratch where it splits K."""

    def __init__(self, device: Device, problem: Problem, weight: QuantTensors[View], n: int, k: int) -> None:
        self._launch, self._problem, self._n, self._k = device.launch, problem, n, k
        self._weight, self._item_bytes = quantized(weight, n, k), problem.x.element.bits // 8

    def borrow_from(self, scratch: Scratch) -> None:
        self._scratch = scratch

    def __call__(
        self,
        x: int,
        tokens: int,
        x_stride: int,
        bias: int,
        y: int,
        stream: int,
        scales: int = 0,
        stride: int = 0,
    ) -> None:
        problem, n = self._problem, self._n
        program, count, splits = _tiling(problem, tokens, n, self._k)
        rows = x, x_stride * self._item_bytes, scales, 1, stride, 0, 0, 0, 0, 0, tokens, self._k
        if splits == 1:
            self._launch(program, count, stream, *rows, *self._weight, bias, y, 0, 1)
            return
        parts = self._scratch.take(tokens * splits * n * ITEM_BYTES["float32"], stream)
        try:
            self._launch(program, count * splits, stream, *rows, *self._weight, bias, y, parts, splits)
            program = programs.combine("float32", problem.out_dtype, splits, problem.n_aligned)
            self._launch(program, tokens * ceil_div(n, programs.ITEMS), stream, parts, 0, 0, 0, y, n)
        finally:
            self._scratch.give_back(parts)


class TritonMappedGemm:
    def __init__(
        self,
        device: Device,
        problem: Problem,
        first: QuantTensors[View],
        n: int,
        k: int,
        distance: int,
        gate: Gate | None,
    ) -> None:
        self._launch, self._problem, self._weight, self._k = device.launch, problem, quantized(first, n, k), k
        self._n, self._distance = n, distance
        self._curve, self._limit = gate.curve if gate else None, gate.limit if gate else 0.0

    def __call__(
        self,
        x: QuantTensors[View],
        tiles: Tiles,
        fanout: int,
        factors: int,
        biases: tuple[int, int],
        y: int,
        stream: int,
        reused: bool = False,
    ) -> None:
        program = mapped_program(self._problem, tiles.width, self._curve)
        grid = tiles.capacity * ceil_div(self._n, program.constants["PLAN"].outputs)
        operands = *quantized(x, x.codes.shape[0], self._k), *self._weight, *tiles
        mapping = fanout, factors, biases[0], biases[1] - biases[0], self._distance
        width = self._n // 2 if self._curve else self._n
        self._launch(program, grid, stream, *operands, *mapping, self._limit, y, width)
