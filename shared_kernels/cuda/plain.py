"""Kernel arguments for the structs of csrc/plain.cuh."""

from shared_kernels.dlpack import View
from shared_kernels.formats import Planes

MATRIX = "Pqq"
PLAIN = 3 * MATRIX + "ii"


def matrix_arguments(view: View | None) -> tuple[int, ...]:
    return (view.pointer, *view.strides) if view else (0, 0, 0)


def plain_arguments(planes: Planes[View], n: int, k: int) -> tuple[int, ...]:
    codes, scales, zeros, _ = map(matrix_arguments, planes)
    return *codes, *scales, *zeros, n, k
