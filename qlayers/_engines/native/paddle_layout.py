"""Plain integer codes to and from the layout of Paddle's `weight_quantize`, on their own device.

Both are held as `[N, K * bits / 8]`, and the result has the dtype that came in.
"""

import numpy as np

from qlayers._engines.fallback.codecs import pack, unpack
from qlayers._framework.arrays import Array
from qlayers._packing.paddle_layouts import permutation


def to_paddle_layout(plain: Array, bits: int, arch: int) -> Array:
    n, width = plain.shape
    return _permuted(plain, bits, *permutation(n, width * 8 // bits, bits, arch))


def from_paddle_layout(stored: Array, bits: int, arch: int) -> Array:
    n, width = stored.shape
    shape, order = permutation(n, width * 8 // bits, bits, arch)
    return _permuted(stored, bits, tuple(shape[axis] for axis in order), tuple(np.argsort(order).tolist()))


def _permuted(codes: Array, bits: int, shape: tuple[int, ...], order: tuple[int, ...]) -> Array:
    """The fields, with the axes of `shape` put in `order`."""
    fields = unpack(bits, codes.view("uint8"))
    if bits == 8:  # Adding half the range takes a signed code to an unsigned one, and back.
        fields = (fields + 128) % 256
    moved = codes.space.array(fields.reshape(*shape).tensor.permute(list(order)))
    return pack(bits, moved.reshape(*fields.shape)).view(codes.dtype)
