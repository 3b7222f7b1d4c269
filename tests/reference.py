"""A slow float64 decoder that shares no code with the kernels, and random matrices to feed both."""

import ml_dtypes
import numpy as np

from shared_kernels.formats import E8M0, Element, Format, QuantTensors


def dtype(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def pack(element: Element, fields: np.ndarray) -> np.ndarray:
    """Rows of unsigned fields as little-endian bit streams."""
    n, k = fields.shape
    bits = np.unpackbits(fields.astype(np.uint8)[..., None], axis=-1, count=element.bits, bitorder="little")
    stream = np.packbits(bits.reshape(n, k * element.bits), axis=-1, bitorder="little")
    return stream.view(dtype(element.storage))


def unpack(element: Element, codes: np.ndarray, k: int) -> np.ndarray:
    bits = np.unpackbits(codes.view(np.uint8), axis=-1, bitorder="little")[:, : k * element.bits]
    return np.packbits(bits.reshape(len(codes), k, element.bits), axis=-1, bitorder="little")[..., 0]


def decode(element: Element, fields: np.ndarray) -> np.ndarray:
    if element.offset:
        return fields.astype(np.float64) - element.offset
    return fields.view(dtype(element.name)).astype(np.float64)


def spread(format: Format, per_block: np.ndarray, n: int, k: int) -> np.ndarray:
    """Each block's value at every position of the block."""
    rows, columns = format.block_shape(n, k)
    return per_block[np.arange(n) // rows][:, np.arange(k) // columns]


def dequantize(format: Format, tensors: QuantTensors[np.ndarray], k: int) -> np.ndarray:
    n = len(tensors.codes)
    values = decode(format.element, unpack(format.element, tensors.codes, k))
    if tensors.zeros is not None:
        values -= spread(format, tensors.zeros, n, k)
    scales = tensors.scales.view(dtype(format.scale_dtype)).astype(np.float64)
    values *= spread(format, scales, n, k)
    if tensors.outer is not None:
        values *= tensors.outer.astype(np.float64)[:, None]
    return values


def random_planes(format: Format, n: int, k: int, rng: np.random.Generator) -> QuantTensors[np.ndarray]:
    """Any finite code, under scales that differ from block to block and keep weights near 1 or below."""
    element, specs = format.element, format.tensor_specs(n, k)
    fields = np.arange(2**element.bits, dtype=np.uint8)
    codes = pack(element, rng.choice(fields[np.isfinite(decode(element, fields))], (n, k)))

    scales = 2 ** rng.uniform(-3, 0, specs.scales.shape) / element.high
    zeros = outer = None
    if format.zero_point:
        half = 2 ** (element.bits - 1)
        zeros = rng.integers(-half, half, specs.scales.shape, dtype=np.int8)
    if format.outer_scale:
        outer = (rng.uniform(1, 2, 1) / (256 * element.high)).astype(np.float32)
        scales /= outer
    stored = scales.astype(np.float32).astype(dtype(format.scale_dtype))
    return QuantTensors(codes, stored.view(np.uint8) if format.scale_dtype == E8M0 else stored, zeros, outer)
