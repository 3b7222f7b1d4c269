"""Kernel arguments for the structs of matrix.cuh and plain.cuh in csrc/common."""

from shared_kernels.dlpack import View
from shared_kernels.formats import QuantTensors

RUN = 8
MATRIX = "Pqq"
PLAIN = 3 * MATRIX + "Pii"


def matrix_arguments(view: View | None) -> tuple[int, ...]:
    return (view.pointer, *view.strides) if view else (0, 0, 0)


def plain_arguments(tensors: QuantTensors[View], n: int, k: int) -> tuple[int, ...]:
    codes, scales, zeros = map(matrix_arguments, tensors[:3])
    return *codes, *scales, *zeros, tensors.outer.pointer if tensors.outer else 0, n, k
