"""The byte layouts of Paddle's `weight_quantize` and of FastDeploy's Machete, each with its inverse.

`codes` are signed int8 of shape `[N, K]`. Both layouts store a code with half its range added.
"""

import numpy as np

from qlayers._packing.fields import pack, signed, unpack, unsigned

ARCHS = 70, 75, 80, 86, 89, 90, 100  # all but the first share one layout
LINE_COLUMNS, LINE_BYTES = 64, 128  # from arch 75, a line holds this much of K for 2 or 4 channels


def pack_weight_only(codes: np.ndarray, bits: int, arch: int) -> np.ndarray:
    """The int8 tensor that `weight_quantize` returns, of shape `[N * bits / 8, K]`."""
    n, k = codes.shape
    shape, order = permutation(n, k, bits, arch)
    stream = unsigned(codes, bits).reshape(shape).transpose(order).reshape(1, -1)
    return pack(stream, bits, "int8").reshape(-1, k)


def unpack_weight_only(stored: np.ndarray, bits: int, arch: int) -> np.ndarray:
    n, k = len(stored) * 8 // bits, stored.shape[1]
    shape, order = permutation(n, k, bits, arch)
    stream = unpack(stored, bits).reshape([shape[axis] for axis in order])
    return signed(stream.transpose(np.argsort(order)).reshape(n, k), bits)


def pack_machete(codes: np.ndarray, bits: int) -> np.ndarray:
    """What Machete's prepack starts from: int32 of shape `[K * bits / 32, N]`."""
    if (k := codes.shape[1]) % (32 // bits):
        raise ValueError(f"Machete's INT{bits} packing needs K to be a multiple of {32 // bits}, got {k}")
    return np.ascontiguousarray(pack(unsigned(codes, bits), bits, "int32").T)


def unpack_machete(words: np.ndarray, bits: int) -> np.ndarray:
    return signed(unpack(words.T, bits), bits)


def check_arch(arch: int | None, keyword: str = "arch") -> int:
    if type(arch) is not int or arch not in ARCHS:
        raise ValueError(
            f"{keyword} must be the arch that weight_quantize was given, or that of the GPU it ran on: "
            f"one of {', '.join(map(str, ARCHS))}; got {arch!r}. The tensors do not tell their layout"
        )
    return arch


def check_sides(n: int, k: int, bits: int, arch: int) -> None:
    rows, columns = (32 // bits, 1) if check_arch(arch) == 70 else (16 // bits, LINE_COLUMNS)
    if n % rows or k % columns:
        raise ValueError(
            f"Paddle's INT{bits} layout for arch {arch} needs N to be a multiple of {rows} "
            f"and K of {columns}, got N={n} and K={k}"
        )


def permutation(n: int, k: int, bits: int, arch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How `[N, K]` splits into axes, and the order in which those are stored."""
    check_sides(n, k, bits, arch)
    if arch == 70:
        # [K, N], with the even channels of each 32-bit word before the odd ones.
        return (n * bits // 32, 16 // bits, 2, k), (3, 0, 2, 1)
    # A line's channels take turns by 64 inputs, of which runs of 8 are dealt out like cards.
    ways = 16 // bits
    return (n // ways, ways, k // LINE_COLUMNS, 8 // ways, ways, 8), (0, 2, 1, 3, 5, 4)
