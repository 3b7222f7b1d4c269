"""Repeats a linear call at the least cost to the host.

A first call reads its operands through DLPack and checks them. All that follows from their shapes is
then settled here, so that the next call that looks the same needs only their addresses.
"""

from collections.abc import Callable
from functools import partial

from qlayers._engines.kernel.operands import as_operand, dtype_of, given_by, input_layout, readable_rows
from qlayers._framework.protocol import Device, Framework, Tensor
from shared_kernels.backend import (
    SCRATCH_FLOATS,
    Backend,
    FusedGemm,
    Gemm,
    Matrix,
    QuantizedGemm,
    Scratch,
    Values,
)
from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.formats import Format, round_up, spans_rows

_LINE_BYTES = 256  # Rows that straddle the cache's lines take twice as long to fetch.

# From the addresses of x, which is aligned, and of the bias and the static scale, to y.
# The last argument is a fused GEMM to launch in the plain one's place.
Shortcut = Callable[[int, int, int, FusedGemm | None], Tensor]


def shortcut_for(
    framework: Framework,
    device: Device,
    backend: Backend,
    matrix: Matrix,
    gemm: Gemm | QuantizedGemm,
    format: Format | None,
    decoded: str | Format | None,
    x: View,
    static: bool,
) -> Shortcut | None:
    """x is first quantized to any `format`. None if it would have to be copied."""
    tokens, stride = readable_rows(x.shape, x.strides, x.dtype, backend.x_alignment)
    if not stride:
        return None
    empty, address, y_shape, dtype = (
        framework.empty,
        framework.address,
        (*x.shape[:-1], matrix.outputs),
        x.dtype,
    )
    current_stream = int if device.platform == "cpu" else partial(framework.stream, device)
    plain: Callable[..., None] = gemm

    def multiply(x: int, bias: int, scale: int, fused: FusedGemm | None) -> Tensor:
        y = empty(y_shape, dtype, device)
        if scale:
            (fused or plain)(x, tokens, stride, bias, address(y), current_stream(), scale)
        else:
            (fused or plain)(x, tokens, stride, bias, address(y), current_stream())
        return y

    if format is None:
        return multiply

    # One allocation holds the codes and scales, the quantizer's scratch, and any decoded values.
    size, tensors = input_layout(format, tokens, matrix.k, x.device)
    size = round_up(size, _LINE_BYTES)
    scratch_at = size if spans_rows(format) and not static else 0
    size, values = size + (SCRATCH_FLOATS * ITEM_BYTES["float32"] if scratch_at else 0), None
    if decoded:
        row = round_up(matrix.k, 16)
        view = View(size, x.device, dtype_of(decoded), (tokens, matrix.k), (row, 1))
        size, values = size + tokens * row * ITEM_BYTES[view.dtype], Values(view, isinstance(decoded, str))
    operand, outer = as_operand(tensors, values), format.outer_scale
    operand_at, operand_stride = operand.codes.pointer, operand.codes.strides[0]
    scales_at, outer_at = (view.pointer if view else 0 for view in (tensors.scales, tensors.outer))
    scales_stride = operand.scales.strides[1] if operand.scales else 0
    take, give_back = scratch_of(framework, device)
    source = x._replace(shape=(tokens, matrix.k), strides=(stride, 1))
    quantize = backend.quantizer(format, source, tensors, given_by(format, static), values)

    def quantize_and_multiply(x: int, bias: int, scale: int, fused: FusedGemm | None) -> Tensor:
        y, stream, launch = empty(y_shape, dtype, device), current_stream(), fused or plain
        base = take(size, stream)
        try:
            # The static scale stands for the outer one if there is one, and that is what a GEMM applies.
            scale, x_at = scale or base + (outer_at or scales_at), base + operand_at
            quantize(
                x,
                base,
                base + scales_at if outer else scale,
                scale,
                x_at,
                scratch_at and base + scratch_at,
                stream,
            )
            if scales_stride:
                launch(x_at, tokens, operand_stride, bias, address(y), stream, scale, scales_stride)
            else:
                launch(x_at, tokens, operand_stride, bias, address(y), stream)
        finally:
            give_back(base)
        return y

    return quantize_and_multiply


def scratch_of(framework: Framework, device: Device) -> Scratch:
    if bare := framework.scratch(device):
        return bare
    held: dict[int, Tensor] = {}

    def take(size: int, _: int) -> int:
        memory = framework.empty((size,), "uint8", device)
        held[address := framework.address(memory)] = memory
        return address

    return Scratch(take, held.pop)
