"""Paddle's tensors, places and streams."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from paddle_impl.autograd import float_matmul, needs_gradient, with_backward, with_gradient
from paddle_impl.fused import fused_kernel
from paddle_impl.memory import places, views
from paddle_impl.ops import PaddleOps
from qlayers._config.platforms import hip_platform, platform_name
from qlayers._engines.selection import device_target
from qlayers._framework.fused import FusedKernel
from qlayers._framework.ops import Ops
from qlayers._framework.protocol import Device
from shared_kernels import dlpack
from shared_kernels.backend import Matrix

_DTYPES = {name: getattr(paddle, name) for name in dlpack.ITEM_BYTES if hasattr(paddle, name)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_META = Device("meta")


class PaddleFramework:
    name = "paddle"
    library: Any = paddle
    tensor_type: type = Tensor
    transposed = True
    ops: Ops = PaddleOps()
    address = staticmethod(dlpack.pointer)
    needs_gradient = staticmethod(needs_gradient)
    with_backward = staticmethod(with_backward)
    with_gradient = staticmethod(with_gradient)

    def default_device(self) -> Device:
        return self.named_device(paddle.get_device())

    def default_dtype(self) -> str:
        return paddle.get_default_dtype()

    def named_device(self, device: Any) -> Device:
        place = paddle.device._convert_to_place(device) if isinstance(device, str) else device
        return self.device(paddle._C_ops.empty([1], paddle.uint8, place))

    def device(self, tensor: Tensor) -> Device:
        place = tensor.place
        if place.is_gpu_place():
            return _gpu(place.gpu_device_id())
        if place.is_xpu_place():
            return Device("xpu", place.xpu_device_id())
        if place.is_custom_place():
            return Device(platform_name(place.custom_device_type()), place.custom_device_id())
        if place.is_cpu_place():
            return Device("cpu")
        return _META if lacks_memory(tensor) else Device("pinned")

    def on_cpu(self, tensor: Tensor) -> bool:
        return tensor.place.is_cpu_place()

    def dtype(self, tensor: Tensor) -> str:
        return _DTYPE_NAMES.get(tensor.dtype) or str(tensor.dtype)

    def dtype_name(self, dtype: Any) -> str:
        return str(dtype).removeprefix("paddle.")

    def view(self, tensor: Tensor) -> dlpack.View:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected a paddle tensor, got {type(tensor).__name__}")
        return dlpack.view(tensor)

    def signature(self, x: Tensor, bias: Tensor | None) -> Hashable:
        return self.view(x)[1:], None if bias is None else self.view(bias)[1:]

    def stream(self, device: Device) -> int:
        return paddle.base.core._get_current_stream(device.number).raw_stream  # type: ignore[attr-defined]

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> Tensor:
        if device.platform == "meta":  # as LazyGuard makes them
            return EagerParamBase(list(shape), _DTYPES[dtype], trainable=False).detach()
        # paddle.empty spends three times as long on its arguments as on the allocation.
        return paddle._C_ops.empty(shape, _DTYPES[dtype], _native(device))  # type: ignore[arg-type]

    def scratch(self, device: Device) -> None:
        return None

    def copy(self, tensor: Tensor, device: Any = None, dtype: str | None = None) -> Tensor:
        if isinstance(device, Device) and device == _META:
            return self.empty(tuple(tensor.shape), dtype or self.dtype(tensor), _META)
        here = self.device(tensor)
        there = (
            here if device is None else device if isinstance(device, Device) else self.named_device(device)
        )
        source = views.contiguous(tensor)
        with places.on_device_of(source):
            if dtype and dtype != self.dtype(source):
                source = source.cast(dtype)  # type: ignore[arg-type]
            elif there == here:
                copy = source._copy_to(source.place, False)  # on the current stream, like any op
                return copy.clone() if copy._is_shared_buffer_with(tensor) else copy
            return source if there == here else places.transfer(source, _native(there))

    def assign(self, target: Tensor, source: Tensor) -> None:
        values = self.copy(source, self.device(target), self.dtype(target))
        with places.on_device_of(target):
            target.copy_(values, False)  # type: ignore[call-arg]

    def clear(self, tensor: Tensor) -> None:
        if 0 not in tensor.shape:
            with places.on_device_of(tensor):
                tensor.zero_()

    def reshape(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if tuple(tensor.shape) == shape:
            return tensor
        if 0 in shape:  # to Paddle, a 0 means "as before"
            return self.empty(shape, self.dtype(tensor), self.device(tensor))
        return views.reshape(views.contiguous(tensor if tensor.ndim else tensor[None]), shape)

    def reinterpret(self, tensor: Tensor, dtype: str) -> Tensor:
        return views.reinterpret(views.contiguous(tensor), _DTYPES[dtype])

    def take(self, tensor: Tensor, indices: Tensor, axis: int) -> Tensor:
        axis %= tensor.ndim
        if 0 in tensor.shape:
            shape = (*tensor.shape[:axis], len(indices), *tensor.shape[axis + 1 :])
            return self.empty(shape, self.dtype(tensor), self.device(tensor))
        with self.ops.scope(tensor):
            return self.ops.take(views.contiguous(tensor), indices, axis)

    def all_finite(self, tensor: Tensor) -> bool:
        with places.on_device_of(tensor):
            return bool(paddle.isfinite(tensor.detach()).all())

    def float_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return float_matmul(x, weight, bias)

    def fused_kernel(self, matrix: Matrix, device: Device) -> FusedKernel:
        return fused_kernel(self, matrix, device)

    def parameter(self, tensor: Tensor) -> Tensor:
        parameter = EagerParamBase.from_tensor(tensor, trainable=False)
        parameter.set_init_func(_initialize)  # after LazyGuard, callers initialize() every parameter
        return parameter

    def mark_changed(self, tensor: Tensor) -> None:
        tensor._bump_inplace_version()

    def version(self, tensor: Tensor) -> int:
        return tensor.inplace_version


def lacks_memory(tensor: Tensor) -> bool:
    return not tensor._is_initialized() and 0 not in tensor.shape


def _initialize(parameter: Any, block: Any) -> None:
    """Gives memory to a layer that has none yet. Values stay as they are."""
    if lacks_memory(parameter):
        layer = parameter.weight_loader._layer
        vars(layer)["_parameters"] = layer._parameters.copy()  # the caller may be walking through them
        layer._allocate_on()


@cache
def _gpu(number: int) -> Device:
    """A ROCm build calls its devices GPUs, to DLPack too. Most such builds are for Hygon's."""
    if not paddle.is_compiled_with_rocm():
        return Device("gpu", number)
    architecture = device_target(Device("dcu", number)).architecture
    return Device(hip_platform(architecture) if architecture else "dcu", number)


@cache
def _native(device: Device) -> Any:
    if device.platform == "cpu":
        return paddle.CPUPlace()
    if device.platform == "pinned":
        return paddle.CUDAPinnedPlace()
    if device.platform in ("gpu", "rocm", "dcu"):
        return paddle.CUDAPlace(device.number)
    if device.platform == "xpu":
        return paddle.XPUPlace(device.number)
    platform = platform_name(device.platform)  # which refuses those that are no device
    return paddle.CustomPlace("metax_gpu" if platform == "maca" else platform, device.number)
