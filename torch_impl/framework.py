"""PyTorch's tensors, devices and streams."""

from collections.abc import Hashable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from qlayers._config.platforms import hip_platform
from qlayers._framework.fused import FusedKernel
from qlayers._framework.ops import Ops
from qlayers._framework.protocol import Device
from shared_kernels import dlpack
from shared_kernels.backend import Matrix, Scratch
from torch_impl.autograd import needs_gradient, with_backward, with_gradient
from torch_impl.fused import fused_kernel
from torch_impl.ops import TorchOps

_DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# Vendors' builds call their devices "cuda". torch's own "xpu" is Intel's, and ours is Kunlunxin's.
_DEVICE_TYPES = dict.fromkeys(["gpu", "rocm", "dcu", "maca", "xpu"], "cuda") | {"intel_xpu": "xpu"}

_only_instance: Any = cache(object.__new__)


class TorchFramework:
    name = "torch"
    library: Any = torch
    tensor_type: type = Tensor
    transposed = False
    ops: Ops = TorchOps()
    address = staticmethod(Tensor.data_ptr)
    needs_gradient = staticmethod(needs_gradient)
    with_backward = staticmethod(with_backward)
    with_gradient = staticmethod(with_gradient)

    def __new__(cls) -> "TorchFramework":
        """There is one, in copies and pickles too, since compiled graphs are guarded by its identity."""
        return _only_instance(cls)

    def default_device(self) -> Device:
        return self.named_device(None)

    def default_dtype(self) -> str:
        return _DTYPE_NAMES[torch.get_default_dtype()]

    def named_device(self, device: Any) -> Device:
        return _device(torch.empty(0, device=device).device)

    def device(self, tensor: Tensor) -> Device:
        return _device(tensor.device)

    def on_cpu(self, tensor: Tensor) -> bool:
        return tensor.device.type == "cpu"

    def dtype(self, tensor: Tensor) -> str:
        return _DTYPE_NAMES[tensor.dtype]

    def dtype_name(self, dtype: Any) -> str:
        return _DTYPE_NAMES[dtype] if isinstance(dtype, torch.dtype) else str(dtype).removeprefix("torch.")

    def view(self, tensor: Tensor) -> dlpack.View:
        if _is_traced():
            raise RuntimeError("quantized layers cannot be traced: a trace would not record their kernels")
        if tensor.is_neg():  # DLPack would drop the sign.
            raise ValueError("a lazily negated tensor has no memory to read; call resolve_neg() on it")
        return dlpack.view(tensor)

    def signature(self, x: Tensor, bias: Tensor | None) -> Hashable:
        of_bias = None if bias is None else self.signature(bias, None)
        return x.shape, x.stride(), x.dtype, x.device, x.is_neg(), type(x), _is_traced(), of_bias

    def stream(self, device: Device) -> int:
        return torch._C._cuda_getCurrentRawStream(device.number)

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> Tensor:
        # Loose sizes are parsed in half the time of a tuple.
        return torch.empty(*(shape or [()]), dtype=_DTYPES[dtype], device=_native(device))

    def scratch(self, device: Device) -> Scratch | None:
        if device.platform != "gpu":
            return None
        number, current_device = device.number, torch._C._cuda_getDevice
        allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc

        def take(size: int, stream: int) -> int:
            if current_device() == number:  # which spares most of what the public function costs
                return allocate(size, stream)
            return torch.cuda.caching_allocator_alloc(size, number, stream)

        return Scratch(take, torch._C._cuda_cudaCachingAllocator_raw_delete)

    def copy(self, tensor: Tensor, device: Any = None, dtype: str | None = None) -> Tensor:
        device = _native(device) if isinstance(device, Device) else device
        cast = _DTYPES[dtype] if dtype else None
        return tensor.detach().to(device=device, dtype=cast, copy=True, memory_format=torch.contiguous_format)

    def assign(self, target: Tensor, source: Tensor) -> None:
        target.detach().copy_(source.detach())

    def clear(self, tensor: Tensor) -> None:
        tensor.zero_()

    def reshape(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return tensor.reshape(shape)

    def reinterpret(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.view(_DTYPES[dtype])

    def take(self, tensor: Tensor, indices: Tensor, axis: int) -> Tensor:
        return tensor.detach().index_select(axis, indices)

    def all_finite(self, tensor: Tensor) -> bool:
        return bool(torch.stack(tensor.detach().aminmax()).isfinite().all())

    def float_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.linear(x, weight.to(x.dtype), bias)

    def fused_kernel(self, matrix: Matrix, device: Device) -> FusedKernel:
        return fused_kernel(matrix, _native(device))

    def parameter(self, tensor: Tensor) -> Tensor:
        with torch.inference_mode(False):
            if tensor.is_inference():  # which could be neither reloaded outside that mode nor differentiated
                memory = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
                tensor = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*memory)
            return torch.nn.Parameter(tensor, requires_grad=False)

    def mark_changed(self, tensor: Tensor) -> None:
        torch.autograd.graph.increment_version(tensor)

    def version(self, tensor: Tensor) -> int:
        return 0 if tensor.is_inference() else tensor._version


@cache
def _device(native: torch.device) -> Device:
    number = native.index or 0
    if native.type != "cuda":
        return Device("intel_xpu" if native.type == "xpu" else native.type, number)
    if torch.version.hip:
        return Device(hip_platform(torch.cuda.get_device_properties(number).gcnArchName), number)
    if getattr(torch.version, "maca", None) or "metax" in torch.__version__:
        return Device("maca", number)
    return Device("xpu" if find_spec("torch_xmlir") else "gpu", number)


@dlpack.exported_view.register
def _exported_view(tensor: Tensor) -> dlpack.View:
    """For torch before 2.10, whose `__dlpack__` refuses FP8, a need for gradients and other GPUs' tensors."""
    exported = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    view = dlpack.capsule_view(torch.to_dlpack(exported))
    return view._replace(dtype=_DTYPE_NAMES[tensor.dtype], strides=tensor.stride())


def _is_traced() -> bool:
    return bool(
        torch._C._get_tracing_state() or (torch._C._len_torch_dispatch_stack() and _is_traced_by_fx())
    )


def _is_traced_by_fx() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


@cache
def _native(device: Device) -> torch.device:
    if device.platform in ("cpu", "meta"):
        return torch.device(device.platform)
    return torch.device(_DEVICE_TYPES.get(device.platform, device.platform), device.number)
