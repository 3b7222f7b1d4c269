"""The prepacked layout, which csrc/common/packed.cuh defines: its sizes, and the way in and out."""

from functools import cache
from typing import NamedTuple

from shared_kernels.backend import Matrix
from shared_kernels.cuda.compiler import CUDA_TYPES, Program, format_constants
from shared_kernels.cuda.plain import MATRIX, PLAIN, matrix_arguments, plain_arguments
from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.formats import E8M0, WHOLE, Format, QuantTensors, ceil_div, round_up
from shared_kernels.gpu.driver import Chip, Device
from shared_kernels.gpu.launcher import Kernel

TILE_ROWS, SLAB_ROWS, STEP = 16, 64, 128
_THREADS = 128
_LONGEST_INT32_SUM = 2**31 // 128**2 - 1


class Layout(NamedTuple):
    format: Format
    eight_bit: bool = False  # in the order of the 8-bit tensor cores, not the 16-bit ones
    gated: bool = False

    @property
    def swizzled(self) -> bool:
        """Whether the tensor cores read the codes as they are."""
        return self.eight_bit and self.format.element.bits == 8

    @property
    def step(self) -> int:
        """Columns in a record."""
        return STEP // 2 if self.format.element.bits > 8 else STEP

    @property
    def groups(self) -> int:
        """Scales that a row has in each record."""
        return 0 if self.format.block[1] == WHOLE else ceil_div(STEP, self.format.block[1])

    @property
    def scale_bytes(self) -> int:
        """For one row and group."""
        shared_by_two = self.groups and self.format.block[0] > 1 and self.format.scale_dtype == "float32"
        return 2 if shared_by_two and not self.gated else ITEM_BYTES[self.format.scale_dtype]

    @property
    def record_bytes(self) -> int:
        group_bytes = self.scale_bytes + self.format.zero_point
        return SLAB_ROWS * (self.step * self.format.element.bits // 8 + self.groups * group_bytes)

    def records(self, n: int, k: int) -> int:
        return ceil_div(n, SLAB_ROWS) * ceil_div(k, self.step)

    def size(self, n: int, k: int) -> int:
        """The two orders differ in size, so that a prepack in one is refused as the other."""
        return self.records(n, k) * self.record_bytes + round_up(n, SLAB_ROWS) * 5 + 64 * self.eight_bit

    def constants(self) -> dict[str, object]:
        return {
            **format_constants(self.format),
            "EIGHT_BIT": self.eight_bit,
            "GATED": self.gated,
            "RECORD_BYTES": self.record_bytes,
        }

    def program(self) -> Program:
        return Program("convert/prepack.cu", self.constants())

    def decoding_program(self, dtype: str) -> Program:
        return Program("convert/decode_rows.cu", self.constants()).given(
            Activation="BFloat16", Float=CUDA_TYPES[dtype]
        )


def multiplies_in_8_bits(weights: Format, activations: Format | None, capability: int) -> bool:
    """Only if the GPU has tensor cores for x's codes, and the weights' codes are exact in that type."""
    if not activations or activations.element.bits != 8 or activations.block[1] not in (WHOLE, STEP):
        return False
    if not activations.element.is_integer and capability < 89:
        return False
    if weights.element.bits == 4:
        # A fresh sum for every 32 columns makes wgmma slower than on 16-bit weights that hold their scales.
        if capability == 90 and weights.scale_dtype == E8M0:
            return False
        return weights.block[1] in (WHOLE, 32, 64, STEP) and not weights.outer_scale
    widths = (WHOLE,) if weights.element.is_integer else (WHOLE, STEP)
    return weights.element == activations.element and weights.block[1] in widths and not weights.zero_point


def layout_of(matrix: Matrix, chip: Chip) -> Layout:
    weights, _, k, activations, gated = matrix[:5]
    overflows = activations and activations.element.is_integer and k > _LONGEST_INT32_SUM
    eight_bit = multiplies_in_8_bits(weights, activations, chip.capability) and not overflows
    return Layout(weights, eight_bit, gated)


class CudaPrepack:
    def __init__(self, device: Device) -> None:
        self._device = device

    def size(self, matrix: Matrix) -> int:
        return layout_of(matrix, self._device.chip).size(matrix.n, matrix.k)

    def pack(self, matrix: Matrix, tensors: QuantTensors[View], out: View, stream: int) -> None:
        layout, (n, k) = layout_of(matrix, self._device.chip), matrix[1:3]
        arguments = stream, *plain_arguments(tensors, n, k), out.pointer
        _kernel(self._device, "pack_rows", layout)(ceil_div(n, _THREADS), 1, *arguments)
        _kernel(self._device, "pack", layout)(layout.records(n, k), 1, *arguments)
        separate(self._device, layout, stream)

    def unpack(self, matrix: Matrix, packed: View, out: QuantTensors[View], stream: int) -> None:
        layout, (n, k) = layout_of(matrix, self._device.chip), matrix[1:3]
        arguments = stream, *plain_arguments(out, n, k), packed.pointer
        _kernel(self._device, "unpack", layout)(layout.records(n, k), 1, *arguments)

    def decode(self, matrix: Matrix, packed: int, first_row: int, out: View, stream: int) -> None:
        layout, (n, k), rows = layout_of(matrix, self._device.chip), matrix[1:3], out.shape[0]
        arguments = packed, n, k, first_row // SLAB_ROWS, rows, *matrix_arguments(out)
        _decoder(self._device, layout, out.dtype)(layout.records(rows, k), 1, stream, *arguments)


def separate(device: Device, layout: Layout, stream: int) -> None:
    """No later kernel starts before all earlier work has ended. See csrc/common/overlap.cuh."""
    _kernel(device, "separate", layout)(1, 1, stream)


@cache
def _decoder(device: Device, layout: Layout, dtype: str) -> Kernel:
    binary = layout.decoding_program(dtype).binary_for(device)
    return Kernel(device, binary, "decode_rows", ["Pii", "i", "i", MATRIX], _THREADS, overlap=True, bulk=True)


@cache
def _kernel(device: Device, name: str, layout: Layout) -> Kernel:
    signature = [] if name == "separate" else [PLAIN, "P"]
    return Kernel(device, layout.program().binary_for(device), name, signature, _THREADS)
