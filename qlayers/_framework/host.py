"""Copies between a framework's tensors and NumPy."""

from math import prod

import numpy as np

from qlayers._framework.protocol import Device, Framework, Tensor, check_tensor
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import E8M0


def to_array(framework: Framework, tensor: Tensor) -> np.ndarray:
    if not prod(tensor.shape):
        return np.empty(tensor.shape, framework.dtype(tensor))
    host = framework.copy(tensor, Device("cpu"))
    return framework.view(host).numpy().copy()


def to_tensor(framework: Framework, array: np.ndarray, device: Device) -> Tensor:
    """A scalar gets one axis, without which Paddle cannot write it."""
    host = framework.empty(array.shape or (1,), array.dtype.name, Device("cpu"))
    if array.size:
        framework.view(host).numpy()[...] = array
    return host if device.platform == "cpu" else framework.copy(host, device)


def loaded_tensor(framework: Framework, given: Tensor | np.ndarray, label: str) -> Tensor:
    """What a `weight_loader` was given, as the framework's tensor. E8M0 scales are held as bytes."""
    if isinstance(given, np.ndarray) and given.dtype.name in ITEM_BYTES:
        given = to_tensor(
            framework, given.view(np.uint8) if given.dtype.name == E8M0 else given, Device("cpu")
        )
    if not isinstance(given, framework.tensor_type):
        check_tensor(framework, given, label, [])
    return with_memory(given)


def with_memory(tensor: Tensor) -> Tensor:
    """For kernels to read. A quantized layer's own `weight` has no floats until it is decoded."""
    return tensor._decode() if hasattr(tensor, "_decode") else tensor
