"""The structs that kernels take: their types for the compiler, and their values for a launch.

A type is spelled as Triton does, and "i64:16" also promises a multiple of 16. For a pointer that
counts bytes. A launch passes the fields of all structs in one flat list.
"""

from typing import Any, NamedTuple

from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.formats import Format, QuantTensors
from shared_kernels.mapping import Tiles

POINTERS = {"bfloat16": "*bf16", "float16": "*fp16", "float32": "*fp32"}
TILES = Tiles._make(("*i32", "*i32", "i32", "i32"))
SPAN = 128  # the columns that are prepacked together


class Strided(NamedTuple):
    pointer: Any
    row_stride: Any
    column_stride: Any


class Quantized(NamedTuple):
    codes: Any
    code_stride: Any  # in bytes
    scales: Strided
    zeros: Strided
    outer: Any
    outer_stride: Any
    rows: Any
    columns: Any


class Indices(NamedTuple):
    pointer: Any
    stride: Any
    length: Any


class Mapping(NamedTuple):
    """What goes by slot or by expert. Addresses that may be 0 are integers, and distances count bytes."""

    fanout: Any
    factors: Any
    bias: Any
    bias_distance: Any
    weight_distance: Any


def strided_type(dtype: str, aligned: bool = False) -> Strided:
    """FP8 is read as bytes: vendors disagree on what those mean."""
    pointer = POINTERS.get(dtype, "*i8" if dtype == "int8" else "*u8")
    if aligned:
        return Strided(f"{pointer}:16", f"i64:{16 // ITEM_BYTES[dtype]}", "i64")
    return Strided(pointer, "i64", "i64")


def quantized_type(format: Format, aligned: bool) -> Quantized:
    promise = ":16" if aligned else ""
    scales, zeros = strided_type(format.scale_dtype), strided_type("int8")
    columns = "i32:32" if aligned else "i32"
    return Quantized("*u8" + promise, "i64" + promise, scales, zeros, "*fp32", "i64", "i32", columns)


def packed_type(format: Format) -> Quantized:
    scales, zeros = (strided_type(dtype).pointer + ":16" for dtype in (format.scale_dtype, "int8"))
    return quantized_type(format, True)._replace(
        scales=Strided(scales, "i64", "i64:16"), zeros=Strided(zeros, "i64", "i64:16"), columns="i32"
    )


def indices_type(dtype: str) -> Indices:
    return Indices("*i64" if dtype == "int64" else "*i32", "i64", "i32")


def is_aligned(matrix: View, columns: int) -> bool:
    """Whether a matrix keeps the promises of its aligned type, which is read 16 bytes at a time."""
    row_bytes = matrix.strides[0] * ITEM_BYTES[matrix.dtype]
    return matrix.strides[1] == 1 and matrix.pointer % 16 == row_bytes % 16 == columns % 32 == 0


def strided(matrix: View | None) -> tuple[int, ...]:
    return (matrix.pointer, *matrix.strides) if matrix else (0, 0, 0)


def indices(vector: View | None) -> tuple[int, ...]:
    return (vector.pointer, *vector.strides, *vector.shape) if vector else (0, 0, 0)


def quantized(tensors: QuantTensors[View], rows: int, columns: int) -> tuple[int, ...]:
    codes, scales, zeros, outer = tensors
    outer_fields = (outer.pointer, outer.strides[0] if outer.shape > (1,) else 0) if outer else (0, 0)
    row_bytes = codes.strides[0] * ITEM_BYTES[codes.dtype]
    return codes.pointer, row_bytes, *strided(scales), *strided(zeros), *outer_fields, rows, columns
