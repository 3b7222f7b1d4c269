"""Paddle's `weight_only_linear`, whose operands differ between XPU and NVIDIA's GPUs."""

from typing import Any

import paddle
from paddle import Tensor

from paddle_impl.memory import views
from qlayers._engines.native.paddle_layout import from_paddle_layout, to_paddle_layout
from qlayers._framework.arrays import Workspace
from qlayers._framework.fused import FusedKernel
from qlayers._framework.protocol import Device, Framework
from shared_kernels.backend import Matrix

_ARCH = 80  # It only names the layout, which every GPU from sm_75 shares.


def fused_kernel(framework: Framework, matrix: Matrix, device: Device) -> FusedKernel:
    return _XpuKernel(matrix) if device.platform == "xpu" else _GpuKernel(framework, matrix)


class _XpuKernel:
    """It takes plain INT8 codes, and for each channel the float32 value that a code of 127 stands for."""

    columns = None

    def __init__(self, matrix: Matrix) -> None:
        self.scale_spec, self._dtype = ((matrix.n,), "float32"), matrix.format.scale_dtype

    def pack_codes(self, codes: Tensor) -> Tensor:
        return codes

    unpack_codes = unpack_rows = pack_codes

    def pack_scales(self, scales: Tensor) -> Tensor:
        """The product is exact, as scales have 16 bits."""
        return scales.cast("float32").reshape([-1]) * 127

    def unpack_scales(self, scales: Tensor) -> Tensor:
        return (scales / 127).cast(self._dtype).reshape([-1, 1])  # type: ignore[arg-type]

    def __call__(self, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        return paddle.nn.quant.weight_only_linear(x, codes, None, scales, "int8", 0)


class _GpuKernel:
    """It takes unsigned codes in CUTLASS's order, and scales with the channels last."""

    columns = None

    def __init__(self, framework: Framework, matrix: Matrix) -> None:
        format, n, self._k = matrix[:3]
        self._framework, self._bits, self._group = framework, format.element.bits, format.block[1]
        shape = (n,) if self._group < 0 else (self._k // self._group, n)
        self.scale_spec = (shape, format.scale_dtype)

    def pack_codes(self, codes: Tensor) -> Tensor:
        return to_paddle_layout(Workspace(self._framework, codes).array(codes), self._bits, _ARCH).tensor

    def unpack_codes(self, codes: Tensor) -> Tensor:
        return from_paddle_layout(Workspace(self._framework, codes).array(codes), self._bits, _ARCH).tensor

    unpack_rows = unpack_codes

    def pack_scales(self, scales: Tensor) -> Tensor:
        return self._framework.reshape(views.contiguous(scales.T), self.scale_spec[0])

    def unpack_scales(self, scales: Tensor) -> Tensor:
        return views.contiguous(scales.reshape([-1, scales.shape[-1]]).T)

    def __call__(self, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        framework, bits = self._framework, self._bits
        weight = framework.reshape(framework.reinterpret(codes, "int8"), (len(codes) * bits // 8, self._k))
        options: list[Any] = [f"int{bits}", _ARCH, self._group]
        return paddle.nn.quant.weight_only_linear(x, weight, None, scales, *options)
