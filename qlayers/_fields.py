"""Integer codes of 4 or 8 bits in NumPy. Packed fields run along each row, from the low bits up."""

import numpy as np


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
