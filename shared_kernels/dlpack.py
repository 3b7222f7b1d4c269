"""Reads any tensor's memory through DLPack: the C exchange API where it exists, else `__dlpack__`."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, singledispatch
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  Teaches NumPy the names of the small floats.
import numpy as np

CPU = 1  # DLDeviceType

_DTYPES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    (5, 64): "complex64",
    (5, 128): "complex128",
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
    (12, 8): "float8_e5m2",
    (14, 8): "float8_e8m0fnu",
}
ITEM_BYTES = {name: bits // 8 for (_, bits), name in _DTYPES.items()}

# data, device type and index, ndim, dtype code, bits and lanes, shape, strides, byte offset
_DLTensor = struct.Struct("PiiiBBHPPQ")
_DLTensorBuffer = ctypes.c_char * _DLTensor.size
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class View(NamedTuple):
    """A tensor's memory. It owns nothing: keep the tensor alive while the view is in use."""

    pointer: int
    device: tuple[int, int]
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    @property
    def T(self) -> "View":
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def is_dense(self) -> bool:
        return all(stride == 1 for _, stride in merged_axes(self.shape, self.strides))

    def numpy(self) -> np.ndarray:
        """The same memory as an array. For views on the CPU only."""
        size = ITEM_BYTES[self.dtype]
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        reach = [
            (length - 1) * stride * size for length, stride in zip(self.shape, self.strides, strict=True)
        ]
        before = -sum(r for r in reach if r < 0)
        memory = (ctypes.c_char * (sum(map(abs, reach)) + size)).from_address(self.pointer - before)
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, memory, before, strides)  # type: ignore[arg-type]


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def merged_axes(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[tuple[int, int]]:
    """The fewest (length, stride) axes that visit the same elements in the same order."""
    axes: list[tuple[int, int]] = []
    for length, stride in zip(shape, strides, strict=True):
        if axes and axes[-1][1] == length * stride:
            axes[-1] = axes[-1][0] * length, stride
        elif length != 1:
            axes.append((length, stride))
    return axes


def view(tensor: Any) -> View:
    tensor_type: type = type(tensor)
    exchange = _exchange(tensor_type)
    if exchange:
        described = _DLTensorBuffer()
        exchange(tensor, described)
        return _parse(described)
    return exported_view(tensor)


@singledispatch
def exported_view(tensor: Any) -> View:
    """For a type without the exchange API. One whose `__dlpack__` refuses too much registers its own way."""
    # -1 asks for no synchronizing: kernels run on the stream that the tensor's framework is using.
    return capsule_view(tensor.__dlpack__(stream=None if tensor.__dlpack_device__()[0] == CPU else -1))


def capsule_view(capsule: Any) -> View:
    return _parse(_DLTensorBuffer.from_address(_capsule_pointer(capsule, b"dltensor")))


def pointer(tensor: Any) -> int:
    """`view(tensor).pointer`, at a third of the cost."""
    tensor_type: type = type(tensor)
    exchange = _exchange(tensor_type)
    if not exchange:
        return view(tensor).pointer
    described = _DLTensorBuffer()
    exchange(tensor, described)
    fields = _DLTensor.unpack(described)
    return fields[0] + fields[-1]


@cache
def _exchange(tensor_type: type) -> Callable[[Any, Any], int] | None:
    """The type's C function that fills a DLTensor without taking ownership, if it has one."""
    capsule = getattr(tensor_type, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        return None
    address = _capsule_pointer(capsule, b"dlpack_exchange_api")
    major_version, function = (
        ctypes.c_uint32.from_address(address),
        ctypes.c_void_p.from_address(address + 40),
    )
    if major_version.value != 1 or not function.value:
        return None
    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(function.value)


@cache
def _axes(ndim: int) -> Callable[[int], tuple[int, ...]]:
    at, unpack = (ctypes.c_int64 * ndim).from_address, struct.Struct(f"{ndim}q").unpack
    return (lambda address: unpack(at(address))) if ndim else (lambda _: ())


def _parse(described: Any) -> View:
    data, kind, index, ndim, code, bits, _, shape_at, strides_at, offset = _DLTensor.unpack(described)
    read = _axes(ndim)
    shape = read(shape_at)
    return View(
        data + offset,
        (kind, 0 if kind == CPU else index),
        _DTYPES.get((code, bits)) or f"DLPack type {code} of {bits} bits",
        shape,
        read(strides_at) if strides_at else dense_strides(shape),
    )
