"""The prepacked layout, which csrc/packed.cuh defines: its sizes, and the way in and out."""

from functools import cache

from shared_kernels.cuda.compiler import Program, format_constants
from shared_kernels.cuda.plain import PLAIN, plain_arguments
from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.formats import WHOLE, Format, Planes, ceil_div, round_up
from shared_kernels.gpu.driver import Device
from shared_kernels.gpu.launcher import Kernel

TILE_ROWS, SLAB_ROWS, STEP = 16, 64, 128


def groups_per_step(format: Format) -> int:
    return 0 if format.block[1] == WHOLE else ceil_div(STEP, format.block[1])


def record_bytes(format: Format) -> int:
    group_bytes = ITEM_BYTES[format.scale_dtype] + format.zero_point
    return SLAB_ROWS * (STEP * format.element.bits // 8 + groups_per_step(format) * group_bytes)


def record_count(n: int, k: int) -> int:
    return ceil_div(n, SLAB_ROWS) * ceil_div(k, STEP)


def packed_bytes(format: Format, n: int, k: int) -> int:
    row_bytes = 0 if groups_per_step(format) else 4 + format.zero_point
    return record_count(n, k) * record_bytes(format) + round_up(n, SLAB_ROWS) * row_bytes


def layout_constants(format: Format) -> dict[str, object]:
    return {**format_constants(format), "HOST_RECORD_BYTES": record_bytes(format)}


def prepack_program(format: Format) -> Program:
    return Program("prepack.cu", layout_constants(format))


class CudaPrepack:
    size = staticmethod(packed_bytes)

    def __init__(self, device: Device) -> None:
        self._device = device

    def pack(self, format: Format, n: int, k: int, planes: Planes[View], out: View, stream: int) -> None:
        kernel = _kernel(self._device, "pack", format)
        kernel(record_count(n, k), 1, stream, *plain_arguments(planes, n, k), out.pointer)
        _kernel(self._device, "separate", format)(1, 1, stream)

    def unpack(self, format: Format, n: int, k: int, packed: View, out: Planes[View], stream: int) -> None:
        kernel = _kernel(self._device, "unpack", format)
        kernel(record_count(n, k), 1, stream, *plain_arguments(out, n, k), packed.pointer)


@cache
def _kernel(device: Device, name: str, format: Format) -> Kernel:
    signature = [] if name == "separate" else [PLAIN, "P"]
    return Kernel(
        device, prepack_program(format).binary(device.chip.capability), name, signature, threads=128
    )
