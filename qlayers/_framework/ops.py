"""The tensor operations that qlayers computes with, chosen because every device has them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

Tensor = Any
Index = int | slice | tuple[slice, ...]


class Ops(Protocol):
    """None of these waits for the device, or copies from the host.

    Python's operators do the rest, always between two tensors of one dtype. Arithmetic is in float32
    and int32, and off the CPU in 16-bit floats too; other dtypes are only sliced, cast and written.
    Kunlunxin's XPU has the fewest ops, and so sets the limit: there are no integer bit operations.
    """

    def scope(self, like: Tensor) -> AbstractContextManager[None]:
        """Inside it, ops run on `like`'s device, in their operands' dtype, and record no gradient."""

    def full(self, shape: Sequence[int], value: float, dtype: str, like: Tensor) -> Tensor: ...

    def arange(self, count: int, like: Tensor) -> Tensor:
        """In int32."""

    def is_dense(self, tensor: Tensor) -> bool: ...

    def rows(self, tensor: Tensor, rows: slice) -> Tensor:
        """Part of a dense tensor's first axis, in the same memory."""

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """A dense copy."""

    def write(self, target: Tensor, source: Tensor, at: Index = ()) -> None:
        """`target[at] = source`, of one shape and dtype. In Paddle, indexing first may make a copy."""

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor: ...

    def maximum(self, a: Tensor, b: Tensor) -> Tensor: ...

    def minimum(self, a: Tensor, b: Tensor) -> Tensor: ...

    def max(self, tensor: Tensor, axis: int) -> Tensor:
        """The axis stays, with length 1."""

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor: ...

    def sum(self, tensor: Tensor, axis: int) -> Tensor:
        """The axis stays, with length 1."""

    def cumsum(self, vector: Tensor) -> Tensor:
        """In int32."""

    def exp(self, tensor: Tensor) -> Tensor: ...

    def gelu(self, tensor: Tensor) -> Tensor: ...

    def argsort(self, tensor: Tensor) -> Tensor:
        """Along the last axis, ascending and stable, in int32."""

    def count_below(self, ascending: Tensor, values: Tensor) -> Tensor:
        """For each of a vector of values, how many of a sorted vector are smaller, in int32."""

    def take(self, table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        """The items of an axis that an int32 vector names."""

    def put(self, vector: Tensor, indices: Tensor, values: Tensor) -> Tensor:
        """A copy with `values` at int32 `indices`. Of those for one index, any may win."""

    def matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        """x @ weight^T as float32, for two matrices of one dtype. float32 operands keep all their bits."""

    def scale_rows(self, matrix: Tensor, scales: Tensor) -> Tensor:
        """A dense matrix of finite values, times a column of its dtype."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, columns: slice) -> Tensor:
        """y with x @ weight^T + bias in those columns. It may be another tensor if they are all of y's."""

    def widens(self, like: Tensor) -> bool:
        """Whether `matmul` keeps the float32 sums of 16-bit operands. Otherwise it rounds them to 16 bits."""
