"""Moves values between strided arrays of any supported dtype and float32 scratch."""

from collections.abc import Callable
from ctypes import c_size_t
from typing import NamedTuple

import ml_dtypes
import numpy as np
from llvmlite import ir

from shared_kernels.cpu import codecs
from shared_kernels.cpu.codecs import STEP
from shared_kernels.cpu.jit import helper, traced
from shared_kernels.cpu.simd import F32, I8, I16, I32, Pointer, Value, call, constant, switch, where
from shared_kernels.formats import E4M3


class Storage(NamedTuple):
    dtype: type
    bits: ir.Type
    decode: Callable[[Value], Value]
    encode: Callable[[Value], Value]


STORAGES = (
    Storage(np.float32, I32, lambda bits: bits.view(F32), lambda value: value.view(I32)),
    Storage(ml_dtypes.bfloat16, I16, codecs.from_bfloat16, codecs.to_bfloat16),
    Storage(np.float16, I16, codecs.from_float16, codecs.to_float16),
    Storage(np.int8, I8, lambda bits: bits.to(F32), lambda value: value.to(I32).to(I8)),
    Storage(np.uint8, I8, codecs.from_e8m0, codecs.to_e8m0),
    Storage(
        ml_dtypes.float8_e4m3fn,
        I8,
        lambda bits: codecs.from_small_float(E4M3, bits.to(I16) << 8),
        lambda value: codecs.to_small_float(E4M3, value).to(I8),
    ),
)
# Not by dtype: opening another NumPy release's pickle can change the hash of one of ml_dtypes'.
_STORAGE_INDEX = {storage.dtype: index for index, storage in enumerate(STORAGES)}
_ITEM_SIZES = tuple(np.dtype(kind).itemsize for kind in _STORAGE_INDEX)
_FLOATS = tuple(map(np.dtype, _STORAGE_INDEX))[:3]


class Matrix(NamedTuple):
    """An array as kernels see it. Whoever makes one keeps the array alive."""

    address: int
    rows: int
    columns: int
    row_stride: int  # in bytes
    column_stride: int
    storage: int  # index into STORAGES


ABSENT = Matrix(0, 0, 0, 0, 0, 0)


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data` in a fraction of the time: NumPy's ABI puts it right after the object header."""
    return c_size_t.from_address(id(array) + object.__basicsize__).value


def matrix(array: np.ndarray) -> Matrix:
    return Matrix._make((address_of(array), *array.shape, *array.strides, _STORAGE_INDEX[array.dtype.type]))


def float_matrix(name: str, array: np.ndarray) -> Matrix:
    if array.ndim != 2 or array.dtype not in _FLOATS:
        raise ValueError(f"expected {name} to be a matrix of floats, got {array.dtype} {array.shape}")
    return matrix(array)


def check_writable(*arrays: np.ndarray | None) -> None:
    for array in arrays:
        if array is not None and not array.flags.writeable:
            raise ValueError("expected a writable output, got a read-only array")


@traced
def floats_at(address: Value) -> Pointer:
    return Pointer(address)


@traced
def load(pointer: Pointer) -> Value:
    return pointer.load(STEP)


@traced
def store(pointer: Pointer, value: Value) -> None:
    pointer.store(value)


@traced
def splat(number: Value) -> Value:
    return number.to(F32).take([0] * STEP)


@traced
def keep(value: Value, count: Value) -> Value:
    """Clear all but the first `count` lanes."""
    return where(constant(I32, range(value.lanes)) < count, value, value.like(0))


@traced
def prefetch(address: Value) -> None:
    """Any address will do: a prefetch never faults."""
    call("llvm.prefetch.p0", ir.VoidType(), Pointer(address, I8).node, I32(0), I32(3), I32(1))


@traced
def copy_bytes(target: Value, source: Value, count: Value) -> None:
    pointers = Pointer(target, I8).node, Pointer(source, I8).node
    call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *pointers, count.node, ir.IntType(1)(0))


def _accessors(lanes: int) -> tuple[Callable[..., None], Callable[..., None]]:
    def read(address: Value, storage: Value, out: Pointer) -> None:
        def emit(index: int) -> Value:
            return STORAGES[index].decode(Pointer(address, STORAGES[index].bits).load(lanes))

        out.store(switch(storage, range(len(STORAGES)), emit))

    def write(address: Value, storage: Value, values: Pointer) -> None:
        def emit(index: int) -> None:
            Pointer(address).store(STORAGES[index].encode(values.load(lanes)))

        switch(storage, range(len(STORAGES)), emit)

    return traced(read), traced(write)


_read_step, _write_step = _accessors(STEP)
_read_one, _write_one = _accessors(1)


@helper
def read_row(source: Matrix, row: int, start: int, count: int, out: Pointer) -> None:
    stride, storage = source.column_stride, source.storage
    address = source.address + row * source.row_stride + start * stride
    vectorized = count & -STEP if stride == _ITEM_SIZES[storage] else 0
    for i in range(0, vectorized, STEP):
        _read_step(address + i * stride, storage, out + i)
    for i in range(vectorized, count):
        _read_one(address + i * stride, storage, out + i)


@helper
def write_row(target: Matrix, row: int, start: int, count: int, values: Pointer) -> None:
    stride, storage = target.column_stride, target.storage
    address = target.address + row * target.row_stride + start * stride
    vectorized = count & -STEP if stride == _ITEM_SIZES[storage] else 0
    for i in range(0, vectorized, STEP):
        _write_step(address + i * stride, storage, values + i)
    for i in range(vectorized, count):
        _write_one(address + i * stride, storage, values + i)


def is_column_major(array: Matrix) -> bool:
    return array.rows > 1 and 0 < abs(array.row_stride) < abs(array.column_stride)


def transposed(array: Matrix) -> Matrix:
    address, rows, columns, row_stride, column_stride, storage = array
    return Matrix(address, columns, rows, column_stride, row_stride, storage)
