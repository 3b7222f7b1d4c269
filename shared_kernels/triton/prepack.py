"""The prepacked layout, which `kernels.packed` defines: where its tensors lie, and the ways in and out."""

from collections.abc import Callable
from functools import lru_cache

from shared_kernels.backend import Matrix
from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.formats import WHOLE, Format, QuantTensors, ceil_div, round_up
from shared_kernels.triton import programs
from shared_kernels.triton.codec import codec
from shared_kernels.triton.compiler import Target
from shared_kernels.triton.device import Device
from shared_kernels.triton.operands import SPAN, is_aligned, quantized

_LONGEST_INT32_SUM = 2**31 // 128**2 - 1


def stays_in_rows(target: Target, matrix: Matrix) -> bool:
    """Whether the tensor cores take the weights as they are: floats, or 8-bit codes of the type of x's."""
    format, x = matrix.format, matrix.activations
    if not x or x.element != format.element or x.element not in target.fast_elements:
        return format.element.bits > 8
    is_plain = format.block[1] == WHOLE and not (format.zero_point or format.outer_scale)
    overflows = x.element.is_integer and matrix.k > _LONGEST_INT32_SUM
    return is_plain and x.block[1] in (WHOLE, SPAN) and not overflows


@lru_cache(maxsize=4096)
def _layout(
    format: Format, n: int, k: int, in_rows: bool, device: tuple[int, int]
) -> tuple[int, QuantTensors[View]]:
    """The bytes that a matrix takes, and its tensors as offsets into those."""
    codes, scales, zeros, outer = format.tensor_specs(n, k)
    bits, size = format.element.bits, 0

    def place(dtype: str, lines: int, length: int, extra_bytes: int = 0) -> View:
        nonlocal size
        view = View(size, device, dtype, (lines, length), (round_up(length, 16), 1))
        size += round_up(lines * view.strides[0] * ITEM_BYTES[dtype] + extra_bytes, 128)
        return view

    nan_marks = n if codec(format).element.has_nan else 0
    tensors = QuantTensors(
        place("uint8", *codes.shape)
        if in_rows
        else place("uint8", ceil_div(k, SPAN) * bits, n * 16, nan_marks),
        scales and place(scales.dtype, *scales.shape[::-1]).T,
        zeros and place(zeros.dtype, *zeros.shape[::-1]).T,
        outer and place(outer.dtype, 1, *outer.shape)._replace(shape=outer.shape, strides=(1,)),
    )
    return size, tensors


class TritonPrepack:
    def __init__(self, device: Device, copy: Callable[[View, View, int], None]) -> None:
        self._device, self._copy = device, copy

    def size(self, matrix: Matrix) -> int:
        return _layout(*matrix[:3], self.in_rows(matrix), (0, 0))[0]

    def in_rows(self, matrix: Matrix) -> bool:
        return stays_in_rows(self._device.target, matrix)

    def tensors_in(self, packed: View, matrix: Matrix) -> QuantTensors[View]:
        offsets = _layout(*matrix[:3], self.in_rows(matrix), packed.device)[1]
        return offsets.map(lambda view: view._replace(pointer=packed.pointer + view.pointer))

    def pack(self, matrix: Matrix, tensors: QuantTensors[View], out: View, stream: int) -> None:
        self._move("pack", matrix, tensors, self.tensors_in(out, matrix), stream)

    def unpack(self, matrix: Matrix, packed: View, out: QuantTensors[View], stream: int) -> None:
        self._move("unpack", matrix, out, self.tensors_in(packed, matrix), stream)

    def _move(
        self, way: str, matrix: Matrix, plain: QuantTensors[View], packed: QuantTensors[View], stream: int
    ) -> None:
        format, n, k = matrix[:3]
        copies = list(zip(plain.present(), packed.present(), strict=True))
        if not self.in_rows(matrix):
            del copies[0]
            program = programs.repack(way, format, is_aligned(plain.codes, k))
            grid = ceil_div(n, program.constants["HEIGHT"])
            self._device.launch(program, grid, stream, *quantized(plain, n, k), *quantized(packed, n, k))
        for views in copies:
            source, target = views if way == "pack" else views[::-1]
            if len(target.shape) == 1:
                target = target._replace(shape=(1, *target.shape), strides=(0, 1))
            elif target.strides[1] != 1:
                source, target = source.T, target.T
            self._copy(source, target, stream)
