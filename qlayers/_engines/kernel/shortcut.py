"""Repeats a linear call at the least cost to the host.

A first call reads its operands through DLPack and checks them. All that follows from their shapes is
then settled here, so that the next call that looks the same needs only their addresses.
"""

from collections.abc import Callable
from functools import partial

from qlayers._engines.kernel.operands import input_layout, readable_rows
from qlayers._framework.protocol import Device, Framework, Scratch, Tensor
from shared_kernels.backend import SCRATCH_FLOATS, Backend, Gemm, Matrix, QuantizedGemm
from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.formats import round_up, spans_rows

# From the addresses of x, which is aligned, and of the bias and the static scale, to y.
Shortcut = Callable[[int, int, int], Tensor]


def shortcut_for(
    framework: Framework,
    device: Device,
    backend: Backend,
    matrix: Matrix,
    gemm: Gemm | QuantizedGemm,
    x: View,
    static: bool,
) -> Shortcut | None:
    """None if x would have to be copied first."""
    tokens, stride = readable_rows(x.shape, x.strides, x.dtype, backend.x_alignment)
    if not stride:
        return None
    empty, address, y_shape, dtype = framework.empty, framework.address, (*x.shape[:-1], matrix.n), x.dtype
    current_stream = int if device.platform == "cpu" else partial(framework.stream, device)
    launch: Callable[..., None] = gemm
    format = matrix.activations

    def multiply(x: int, bias: int, _: int) -> Tensor:
        y = empty(y_shape, dtype, device)
        launch(x, tokens, stride, bias, address(y), current_stream())
        return y

    if format is None:
        return multiply

    size, tensors = input_layout(format, tokens, matrix.k, x.device)
    assert tensors.scales and not tensors.outer
    codes_stride, scales_at, scales_stride = (
        tensors.codes.strides[0],
        tensors.scales.pointer,
        tensors.scales.strides[1],
    )
    scratch_at = round_up(size, 16) if spans_rows(format) and not static else 0
    total = scratch_at + SCRATCH_FLOATS * ITEM_BYTES["float32"] if scratch_at else size
    take, give_back = framework.scratch(device) or _scratch_of_tensors(framework, device)
    source = x._replace(shape=(tokens, matrix.k), strides=(stride, 1))
    quantize = backend.quantizer(format, source, tensors, "scales" if static else "nothing")

    def quantize_and_multiply(x: int, bias: int, scale: int) -> Tensor:
        y, stream = empty(y_shape, dtype, device), current_stream()
        codes = take(total, stream)
        try:
            scales = scale or codes + scales_at
            quantize(x, codes, scales, scratch_at and codes + scratch_at, stream)
            launch(codes, tokens, codes_stride, bias, address(y), stream, scales, scales_stride)
        finally:
            give_back(codes)
        return y

    return quantize_and_multiply


def _scratch_of_tensors(framework: Framework, device: Device) -> Scratch:
    held: dict[int, Tensor] = {}

    def take(size: int, _: int) -> int:
        memory = framework.empty((size,), "uint8", device)
        held[address := framework.address(memory)] = memory
        return address

    return Scratch(take, held.pop)
