"""Quantizes and dequantizes NumPy arrays with the CPU kernels, so with no framework."""

import numpy as np

from shared_kernels.formats import Format, Planes


def quantize_array(format: Format, matrix: np.ndarray) -> Planes[np.ndarray]:
    from shared_kernels import cpu  # Numba takes a while to load.

    planes = format.planes(*matrix.shape).map(lambda spec: np.empty(*spec))
    cpu.quantize(format, matrix, planes)
    return planes


def dequantize_array(format: Format, planes: Planes[np.ndarray], k: int) -> np.ndarray:
    """In float32."""
    from shared_kernels import cpu

    values = np.empty((len(planes.codes), k), np.float32)
    cpu.dequantize(format, planes.map(np.ascontiguousarray), values)
    return values
