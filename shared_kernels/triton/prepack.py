"""The prepacked layout, which `kernels.packed` defines: where its tensors lie, and the ways in and out."""

from collections.abc import Callable
from functools import lru_cache

from shared_kernels.backend import Matrix
from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.formats import Format, QuantTensors, ceil_div, round_up
from shared_kernels.triton import programs
from shared_kernels.triton.codec import codec
from shared_kernels.triton.device import Device
from shared_kernels.triton.operands import SPAN, is_aligned, quantized


@lru_cache(maxsize=4096)
def _layout(format: Format, n: int, k: int, device: tuple[int, int]) -> tuple[int, QuantTensors[View]]:
    """The bytes that a matrix takes, and its tensors as offsets into those. Floats stay in rows."""
    codes, scales, zeros, outer = format.tensor_specs(n, k)
    bits, size = format.element.bits, 0

    def place(dtype: str, lines: int, length: int, extra_bytes: int = 0) -> View:
        nonlocal size
        view = View(size, device, dtype, (lines, length), (round_up(length, 16), 1))
        size += round_up(lines * view.strides[0] * ITEM_BYTES[dtype] + extra_bytes, 128)
        return view

    lines, length = codes.shape if bits > 8 else (ceil_div(k, SPAN) * bits, n * 16)
    tensors = QuantTensors(
        place("uint8", lines, length, n if codec(format).element.has_nan else 0),
        scales and place(scales.dtype, *scales.shape[::-1]).T,
        zeros and place(zeros.dtype, *zeros.shape[::-1]).T,
        outer and place(outer.dtype, 1, *outer.shape)._replace(shape=outer.shape, strides=(1,)),
    )
    return size, tensors


def tensors_in(packed: View, matrix: Matrix) -> QuantTensors[View]:
    offsets = _layout(*matrix[:3], packed.device)[1]
    return offsets.map(lambda view: view._replace(pointer=packed.pointer + view.pointer))


class TritonPrepack:
    def __init__(self, device: Device, copy: Callable[[View, View, int], None]) -> None:
        self._device, self._copy = device, copy

    def size(self, matrix: Matrix) -> int:
        return _layout(*matrix[:3], (0, 0))[0]

    def pack(self, matrix: Matrix, tensors: QuantTensors[View], out: View, stream: int) -> None:
        self._move("pack", matrix, tensors, tensors_in(out, matrix), stream)

    def unpack(self, matrix: Matrix, packed: View, out: QuantTensors[View], stream: int) -> None:
        self._move("unpack", matrix, out, tensors_in(packed, matrix), stream)

    def _move(
        self, way: str, matrix: Matrix, plain: QuantTensors[View], packed: QuantTensors[View], stream: int
    ) -> None:
        format, n, k = matrix[:3]
        copies = list(zip(plain.present(), packed.present(), strict=True))
        if format.element.bits <= 8:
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
