"""Codes and scales as NumPy arrays, for the small or rare jobs that loading does on the host."""

import numpy as np

from qlayers._fields import pack, unpack
from shared_kernels.formats import E4M3, E8M0, ceil_div


def unpack_fields(codes: np.ndarray, bits: int, k: int) -> np.ndarray:
    """The first k fields of each row of codes, one to a byte."""
    if bits != 6:
        return unpack(codes, bits)[:, :k]
    a, b, c = _dealt(codes, 3)
    fields = [a & 63, (a >> 6 | b << 2) & 63, (b >> 4 | c << 4) & 63, c >> 2]
    return np.stack(fields, -1).reshape(len(codes), -1)[:, :k]


def pack_fields(fields: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `unpack_fields`, as uint8."""
    if bits != 6:
        return pack(fields, bits)
    a, b, c, d = _dealt(fields, 4)
    octets = np.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], -1)
    return octets.reshape(len(fields), -1)[:, : ceil_div(fields.shape[1] * bits, 8)]


def check_scales(scales: np.ndarray, name: str) -> None:
    values = (scales.view(E8M0) if scales.dtype == np.uint8 else scales).astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} holds NaN or inf")
    if scales.dtype.name == E4M3.name and (values < 0).any():
        raise ValueError(f"{name} holds a negative scale, which NVFP4 does not have")


def _dealt(rows: np.ndarray, hands: int) -> list[np.ndarray]:
    """Every `hands`-th column from each start, once zeros have filled the last round."""
    if missing := -rows.shape[1] % hands:
        rows = np.pad(rows, [(0, 0), (0, missing)])
    return [rows[:, start::hands] for start in range(hands)]
