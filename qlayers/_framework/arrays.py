"""A framework's tensors under operators that mean the same in every framework.

A Python number becomes a tensor before it meets one. Otherwise torch on CUDA would divide by
multiplying with a reciprocal, and Paddle would turn -0 into 0, or copy the number from the host.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

from qlayers._framework.protocol import Device, Framework, Tensor


class Workspace:
    """Makes the arrays of one call, on the device of `like`.

    It must not outlive the call: its constants belong to one stream, and perhaps to a captured graph.
    """

    def __init__(self, framework: Framework, like: Tensor) -> None:
        self.framework, self.ops, self._like = framework, framework.ops, like
        self._constants: dict[tuple[float, str], Tensor] = {}

    @property
    def device(self) -> Device:
        return self.framework.device(self._like)

    @property
    def widens(self) -> bool:
        return self.ops.widens(self._like)

    def array(self, tensor: Tensor) -> "Array":
        return Array(self, tensor)

    def constant(self, value: float, dtype: str = "float32") -> "Array":
        if (value, dtype) not in self._constants:
            self._constants[value, dtype] = self.ops.full((1,), value, dtype, self._like)
        return self.array(self._constants[value, dtype])

    def zeros(self, shape: Sequence[int], dtype: str) -> "Array":
        return self.full(shape, 0, dtype)

    def full(self, shape: Sequence[int], value: float, dtype: str) -> "Array":
        return self.array(self.ops.full(shape, value, dtype, self._like))

    def arange(self, count: int) -> "Array":
        return self.array(self.ops.arange(count, self._like))


@contextmanager
def workspace(framework: Framework, like: Tensor) -> Iterator[Workspace]:
    with framework.ops.scope(like):
        yield Workspace(framework, like)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[["Array", "Array | float"], "Array"]:
    return lambda self, other: self._new(function(self.tensor, self.like(other).tensor))


class Array:
    def __init__(self, space: Workspace, tensor: Tensor) -> None:
        self.space, self.tensor = space, tensor

    __add__ = _binary(operator.add)
    __sub__ = _binary(operator.sub)
    __mul__ = _binary(operator.mul)
    __truediv__ = _binary(operator.truediv)
    __floordiv__ = _binary(operator.floordiv)
    __mod__ = _binary(operator.mod)
    __and__ = _binary(lambda a, b: a.logical_and(b))
    __or__ = _binary(lambda a, b: a.logical_or(b))
    __lt__ = _binary(operator.lt)
    __gt__ = _binary(operator.gt)
    equals = _binary(operator.eq)

    def __matmul__(self, weight: "Array") -> "Array":
        """With the transpose of `weight`, in float32."""
        return self._new(self.space.ops.matmul(self.tensor, weight.tensor))

    def __getitem__(self, index: Any) -> "Array":
        return self._new(self.tensor[index])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> str:
        return self.space.framework.dtype(self.tensor)

    @property
    def T(self) -> "Array":
        return self._new(self.tensor.T)

    def like(self, other: "Array | float") -> "Array":
        """A number as an array of this one's dtype."""
        return other if isinstance(other, Array) else self.space.constant(other, self.dtype)

    def to(self, dtype: str) -> "Array":
        return self._new(self.space.ops.cast(self.tensor, dtype))

    def as_dtype(self, dtype: str) -> "Array":
        """Unlike `to`, it makes no copy that is not needed."""
        return self if self.dtype == dtype else self.to(dtype)

    def view(self, dtype: str) -> "Array":
        return self._new(self.space.framework.reinterpret(self.tensor, dtype))

    def reshape(self, *shape: int) -> "Array":
        return self._new(self.space.framework.reshape(self.tensor, shape))

    def column(self) -> "Array":
        return self.reshape(prod(self.shape), 1)

    def resized(self, rows: int, columns: int) -> "Array":
        """This matrix, cut or padded with zeros at its far edges."""
        array = self if self.shape[0] <= rows and self.shape[1] <= columns else self[:rows, :columns]
        if missing := columns - array.shape[1]:
            array = concat([array, self.space.zeros((array.shape[0], missing), self.dtype)], 1)
        if missing := rows - array.shape[0]:
            array = concat([array, self.space.zeros((missing, columns), self.dtype)], 0)
        return array

    def at_least(self, floor: "Array | float") -> "Array":
        """Devices disagree on what this and `at_most` make of NaN."""
        return self._new(self.space.ops.maximum(self.tensor, self.like(floor).tensor))

    def at_most(self, ceiling: float) -> "Array":
        return self._new(self.space.ops.minimum(self.tensor, self.like(ceiling).tensor))

    def rows_times(self, column: "Array") -> "Array":
        """For a dense matrix of finite values."""
        return self._new(self.space.ops.scale_rows(self.tensor, column.tensor))

    def max(self, axis: int) -> "Array":
        return self if self.shape[axis] == 1 else self._new(self.space.ops.max(self.tensor, axis))

    def sum(self, axis: int) -> "Array":
        return self._new(self.space.ops.sum(self.tensor, axis))

    def cumsum(self) -> "Array":
        return self._new(self.space.ops.cumsum(self.tensor))

    def exp(self) -> "Array":
        return self._new(self.space.ops.exp(self.tensor))

    def gelu(self) -> "Array":
        return self._new(self.space.ops.gelu(self.tensor))

    def order(self) -> "Array":
        return self._new(self.space.ops.argsort(self.tensor))

    def count_below(self, values: "Array") -> "Array":
        return self._new(self.space.ops.count_below(self.tensor, values.tensor))

    def pick(self, indices: "Array") -> "Array":
        """The items of the first axis that a vector names."""
        return self._new(self.space.ops.take(self.tensor, indices.tensor))

    def pick_in_rows(self, indices: "Array") -> "Array":
        """`self[i, indices[i, j]]`."""
        rows, columns = self.shape
        return self.column().take(indices + self.space.arange(rows).column() * columns)

    def put(self, indices: "Array", values: "Array") -> "Array":
        return self._new(self.space.ops.put(self.tensor, indices.tensor, values.tensor))

    def replaced(self, condition: "Array", value: "Array | float") -> "Array":
        """`value` where `condition` holds, and this array elsewhere."""
        return self._new(self.space.ops.where(condition.tensor, self.like(value).tensor, self.tensor))

    def take(self, indices: "Array") -> "Array":
        """Each index of a matrix replaced by that row of this table."""
        rows, columns = indices.shape
        found = self.space.ops.take(self.tensor, indices.reshape(rows * columns).tensor)
        return self._new(found).reshape(rows, columns * self.shape[1])

    def _new(self, tensor: Tensor) -> "Array":
        return Array(self.space, tensor)


def concat(arrays: Sequence[Array], axis: int) -> Array:
    space = arrays[0].space
    return arrays[0] if len(arrays) == 1 else space.array(space.ops.concat([a.tensor for a in arrays], axis))
