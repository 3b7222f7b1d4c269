"""Copies between a framework's tensors and NumPy."""

from math import prod

import numpy as np

from qlayers._framework import Device, Framework, Tensor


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
