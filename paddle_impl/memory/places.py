"""Launching on a tensor's own device, and copying between devices."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core, framework


def on_device_of(tensor: Tensor) -> AbstractContextManager[None]:
    """Paddle launches on the current device, wherever the operands are."""
    if is_pinned(tensor) or str(tensor.place) == str(framework._current_expected_place_()):
        return nullcontext()
    return framework._dygraph_place_guard(tensor.place)


def is_pinned(given: Any) -> bool:
    if isinstance(given, tuple):
        return any(map(is_pinned, given))
    return isinstance(given, Tensor) and (
        given.place.is_cuda_pinned_place() or given.place.is_xpu_pinned_place()
    )


def transfer(tensor: Tensor, place: Any) -> Tensor:
    """A dense tensor's copy on another device. Paddle's own waits for neither device's stream."""
    _wait_for(tensor.place)
    _wait_for(place)
    copy = tensor._copy_to(place, True)
    _wait_for(place)
    return copy


def typed_place(place: Any) -> Any:
    """Some functions take only the class of a kind of place, where tensors give a general one."""
    if place.is_cuda_pinned_place():
        return core.CUDAPinnedPlace()
    if place.is_custom_place():
        return core.CustomPlace(place.custom_device_type(), place.custom_device_id())
    if place.is_gpu_place():
        return core.CUDAPlace(place.gpu_device_id())
    return core.XPUPlace(place.xpu_device_id()) if place.is_xpu_place() else core.CPUPlace()


def _wait_for(place: Any) -> None:
    if place.is_gpu_place() or place.is_xpu_place() or place.is_custom_place():
        paddle.device.synchronize(typed_place(place))
