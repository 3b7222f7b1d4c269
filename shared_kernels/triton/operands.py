"""The structs that kernels take: their types for the compiler, and their values for a launch.

A type is spelled as Triton does, and "i64:16" also promises a multiple of 16. For a pointer that
counts bytes. A launch passes the fields of all structs in one flat list.
"""

from typing import Any, NamedTuple

from shared_kernels.dlpack import ITEM_BYTES, View
from shared_kernels.formats import Format, QuantTensors

POINTERS = {"bfloat16": "*bf16", "float16": "*fp16", "float32": "*fp32"}


class Strided(NamedTuple):
    pointer: Any
    row_stride: Any
    column_stride: Any


class Quantized(NamedTuple):
    codes: Any
    code_stride: Any
    scales: Strided
    zeros: Strided
    outer: Any
    outer_stride: Any
    rows: Any
    columns: Any


class Distances(NamedTuple):
    """From one expert's tensors to the next's, in items."""

    codes: Any
    scales: Any
    zeros: Any
    outer: Any


class Mapping(NamedTuple):
    """The fields of Tiles, and what goes by slot or by expert. Addresses that may be 0 are integers."""

    slots: Any
    experts: Any
    capacity: Any
    fanout: Any
    factors: Any
    bias: Any
    bias_distance: Any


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


def is_aligned(matrix: View, columns: int) -> bool:
    """Whether a matrix keeps the promises of its aligned type, which is read 16 bytes at a time."""
    row_bytes = matrix.strides[0] * ITEM_BYTES[matrix.dtype]
    return matrix.strides[1] == 1 and matrix.pointer % 16 == row_bytes % 16 == columns % 32 == 0


def strided(matrix: View | None) -> tuple[int, ...]:
    return (matrix.pointer, *matrix.strides) if matrix else (0, 0, 0)


def distances(first: QuantTensors[View], second: QuantTensors[View]) -> list[int]:
    pairs = zip(first, second, strict=True)
    return [(b.pointer - a.pointer) // ITEM_BYTES[a.dtype] if a and b else 0 for a, b in pairs]


def quantized(tensors: QuantTensors[View], rows: int, columns: int) -> tuple[int, ...]:
    codes, scales, zeros, outer = tensors
    outer_fields = (outer.pointer, outer.strides[0] if outer.shape > (1,) else 0) if outer else (0, 0)
    return codes.pointer, codes.strides[0], *strided(scales), *strided(zeros), *outer_fields, rows, columns
