"""Launches the kernels that quantize, dequantize and copy."""

from functools import cache, lru_cache, partial
from struct import Struct
from typing import NamedTuple

from shared_kernels.backend import SCRATCH_FLOATS, Given, Quantizer, Values
from shared_kernels.cuda.compiler import CUDA_TYPES, Program, format_constants
from shared_kernels.cuda.plain import MATRIX, PLAIN, RUN, matrix_arguments, plain_arguments
from shared_kernels.dlpack import ITEM_BYTES, View, merged_axes
from shared_kernels.formats import WHOLE, Format, QuantTensors, ceil_div
from shared_kernels.gpu.driver import Chip, Device
from shared_kernels.gpu.launcher import Kernel

_THREADS, _MOST_THREADS, _LARGEST_CLUSTER, _COPY_AXES = 256, 512, 8, 9
_RANGE_THREADS, _RANGE_COLUMNS = 512, 1024
_MANY_VALUES = 2**23  # from which a quantizer is bound by throughput, not latency
# The quantizer runs on every call, so its structs are packed ahead, but for their pointers.
_STRIDES, _AFTER_SCALES = Struct(MATRIX[1:]), Struct(MATRIX[1:] + MATRIX)
_PACKED_MATRIX = f"P{_STRIDES.size}s"
_PACKED_PLAIN = f"{_PACKED_MATRIX}P{_AFTER_SCALES.size}sPii"
_Values = tuple[str, bool] | None  # The dtype of Values, and whether they are scaled.


class Team(NamedTuple):
    """The threads that share a block of values."""

    size: int
    kept: int  # runs that each keeps in registers
    threads: int  # launched together
    alone: bool = False  # on the whole matrix

    @property
    def cluster(self) -> int:
        return ceil_div(self.size, self.threads)

    def blocks(self, format: Format, n: int, k: int) -> int:
        """Of threads, for a whole matrix."""
        rows, columns = format.block
        teams = ceil_div(n, max(rows, 1)) * (1 if columns == WHOLE else ceil_div(k, columns))
        return self.cluster if self.alone else ceil_div(teams, self.threads // self.size)

    def launched_with(self, threads: int) -> "Team":
        """In blocks of more threads. A team of several warps must be the whole block."""
        if self.size <= 32:
            return self._replace(threads=threads)
        return Team(threads, ceil_div(self.size * self.kept, threads), threads)


class Conversions:
    def __init__(self, device: Device) -> None:
        self.device = device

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
        assert out.scales
        quantize, outer = (
            self.quantizer(format, source, out, given, None, eps),
            out.outer.pointer if out.outer else 0,
        )
        quantize(source.pointer, out.codes.pointer, out.scales.pointer, outer, 0, scratch, stream)

    def quantizer(
        self,
        format: Format,
        source: View,
        out: QuantTensors[View],
        given: Given,
        values: Values | None = None,
        eps: float = 0.0,
    ) -> Quantizer:
        (n, k), strides = source.shape, _STRIDES.pack(*source.strides)
        team = team_for(self.device.chip, format, given, n, k)
        kind = values and (values.view.dtype, values.scaled)
        find_range, encode = _quantizer(
            self.device, format, source.dtype, given, team, kind, n * k >= _MANY_VALUES
        )
        blocks = team.blocks(format, n, k)
        most_blocks = min(2 * self.device.chip.multiprocessors, SCRATCH_FLOATS // 2)
        most_ranges = 0 if team.alone else min(ceil_div(n * ceil_div(k, _RANGE_COLUMNS), 4), most_blocks)
        plain = plain_arguments(out._replace(codes=values.view) if values else out, n, k)
        after_codes, after_scales = _STRIDES.pack(*plain[1:3]), _AFTER_SCALES.pack(*plain[4:9])

        def quantize(
            source: int, codes: int, scales: int, outer: int, values_at: int, scratch: int, stream: int
        ) -> None:
            ranges = scratch and most_ranges
            if ranges:
                find_range(ranges, 1, stream, source, strides, n, k, scratch)
            plain = values_at if values else codes, after_codes, scales, after_scales, outer, n, k
            encode(blocks, 1, stream, *plain, source, strides, scratch, ranges, eps)

        return quantize

    def dequantize(self, format: Format, tensors: QuantTensors[View], out: View, stream: int) -> None:
        n, k = out.shape
        kernel, blocks = (
            _dequantizer(self.device, format, out.dtype),
            ceil_div(n * ceil_div(k, RUN), _THREADS),
        )
        kernel(blocks, 1, stream, *plain_arguments(tensors, n, k), *matrix_arguments(out))

    def copy(self, source: View, out: View, stream: int) -> None:
        axes = merged_axes(source.shape, source.strides)
        if len(axes) > _COPY_AXES:
            raise ValueError(f"a tensor with {len(axes)} separately strided axes must be made contiguous")
        lengths, strides = zip(*reversed(axes), *[(1, 0)] * (_COPY_AXES - len(axes)), strict=True)
        rows, columns = out.shape
        kernel = _copier(self.device, ITEM_BYTES[source.dtype])
        arguments = source.pointer, *lengths, *strides, out.pointer, out.strides[0], rows, columns
        kernel(ceil_div(rows * columns, _THREADS), 1, stream, *arguments)


def quantize_program(format: Format, dtype: str, given: Given, team: Team, values: _Values = None) -> Program:
    program = Program("convert/quantize.cu", quantize_constants(format, dtype, given, team, values))
    return program.given(RANGE_THREADS=_RANGE_THREADS, RANGE_COLUMNS=_RANGE_COLUMNS)


def quantize_constants(
    format: Format, dtype: str, given: Given, team: Team, values: _Values
) -> dict[str, object]:
    """Those of quantize.cuh."""
    value, scaled = values or (dtype, False)
    return {
        **format_constants(format),
        "Float": CUDA_TYPES[dtype],
        "Value": CUDA_TYPES[value],
        "DECODED": bool(values),
        "SCALED": scaled,
        "THREADS": team.threads,
        "TEAM": team.size,
        "KEPT": team.kept,
        "ALONE": team.alone,
        "GIVEN": given,
        "ROUNDING": format.scale_rounding,
    }


def dequantize_program(format: Format, dtype: str) -> Program:
    return Program(
        "convert/dequantize.cu", {**format_constants(format), "Float": CUDA_TYPES[dtype], "THREADS": _THREADS}
    )


def copy_program(item_bytes: int) -> Program:
    return Program("convert/copy.cu", {"Item": f"u{8 * item_bytes}", "AXES": _COPY_AXES})


@lru_cache(maxsize=4096)
def team_for(chip: Chip, format: Format, given: Given, n: int, k: int) -> Team:
    if format.block == (WHOLE, WHOLE) and given == "nothing":
        for cluster in (1, _LARGEST_CLUSTER) if chip.capability == 90 else (1,):
            team = Team(cluster * _MOST_THREADS, kept=4, threads=_MOST_THREADS, alone=True)
            if n * ceil_div(k, RUN) <= team.size * team.kept:  # Past that, so few SMs would be too slow.
                return team
    rows, columns = format.block
    runs = max(rows, 1) * ceil_div(k if columns == WHOLE else columns, RUN)
    spans = columns == WHOLE or runs > 64
    kept = (8 if n * k >= _MANY_VALUES else 4) if spans else 2
    size = min(1 << (ceil_div(runs, kept) - 1).bit_length(), _MOST_THREADS)
    return Team(size, min(kept, ceil_div(runs, size)), size if size > 32 else _THREADS)


@cache
def _quantizer(
    device: Device, format: Format, dtype: str, given: Given, team: Team, values: _Values, bulk: bool
) -> tuple[Kernel, Kernel]:
    binary = quantize_program(format, dtype, given, team, values).binary_for(device)
    kernel = partial(Kernel, device, binary, overlap=True, bulk=bulk)
    return (
        kernel("find_range", [_PACKED_MATRIX, "i", "i", "P"], _RANGE_THREADS),
        kernel(
            "quantize", [_PACKED_PLAIN, _PACKED_MATRIX, "P", "i", "f"], team.threads, cluster=team.cluster
        ),
    )


@cache
def _dequantizer(device: Device, format: Format, dtype: str) -> Kernel:
    binary = dequantize_program(format, dtype).binary_for(device)
    return Kernel(device, binary, "dequantize", [PLAIN, MATRIX], _THREADS, overlap=True, bulk=True)


@cache
def _copier(device: Device, item_bytes: int) -> Kernel:
    signature = [f"P{2 * _COPY_AXES}q", "P", "q", "q", "q"]
    return Kernel(
        device,
        copy_program(item_bytes).binary_for(device),
        "copy",
        signature,
        _THREADS,
        overlap=True,
        bulk=True,
    )
