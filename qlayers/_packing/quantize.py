"""Quantizes and dequantizes NumPy arrays with the CPU kernels, so with no framework."""

import numpy as np

from shared_kernels.formats import Format, QuantTensors


def quantize_array(format: Format, matrix: np.ndarray) -> QuantTensors[np.ndarray]:
    from shared_kernels import cpu  # Numba takes a while to load.

    tensors = format.tensor_specs(*matrix.shape).map(lambda spec: np.empty(*spec))
    cpu.quantize(format, matrix, tensors)
    return tensors


def dequantize_array(format: Format, tensors: QuantTensors[np.ndarray], k: int) -> np.ndarray:
    """In float32."""
    from shared_kernels import cpu

    values = np.empty((len(tensors.codes), k), np.float32)
    cpu.dequantize(format, tensors.map(np.ascontiguousarray), values)
    return values
