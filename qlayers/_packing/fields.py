"""Codes and scales in NumPy. Packed fields run along each row, from the low bits up."""

import numpy as np

from shared_kernels.formats import E4M3, E8M0, ceil_div


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """Each row's unsigned fields, one to a byte."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    fields = np.empty((len(octets), 2 * octets.shape[1]), np.uint8)
    np.bitwise_and(octets, 15, out=fields[:, ::2])
    np.right_shift(octets, 4, out=fields[:, 1::2])
    return fields


def pack(fields: np.ndarray, bits: int, dtype: str = "uint8") -> np.ndarray:
    """The inverse of `unpack`. A row's last word is filled up with zeros."""
    if spare := -fields.shape[1] % (np.dtype(dtype).itemsize * 8 // bits):
        fields = np.pad(fields, [(0, 0), (0, spare)])
    octets = fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4
    return np.ascontiguousarray(octets).view(dtype)


def signed(fields: np.ndarray, bits: int) -> np.ndarray:
    """The codes of fields that were stored with half their range added."""
    return (fields - np.uint8(2 ** (bits - 1))).view(np.int8)


def unsigned(codes: np.ndarray, bits: int) -> np.ndarray:
    return codes.view(np.uint8) + np.uint8(2 ** (bits - 1))


def to_plain(codes: np.ndarray, bits: int) -> np.ndarray:
    """Signed codes as the plain layout's `weight`."""
    return codes if bits == 8 else pack(unsigned(codes, bits), bits)


def packed_to_plain(words: np.ndarray, bits: int, k: int) -> np.ndarray:
    """The same for k packed fields a row, with half their range added: the plain layout of INT4 already."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return signed(octets[:, :k], bits)
    return pack(unpack(octets, bits)[:, :k], bits) if k % 2 else octets[:, : k // 2]


def from_plain(weight: np.ndarray, bits: int, k: int) -> np.ndarray:
    return weight if bits == 8 else signed(unpack(weight, bits)[:, :k], bits)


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
