"""Paddle's spelling of the ops that the `framework` back end computes with."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import paddle
from paddle import Tensor
from paddle.base import core, framework


class PaddleOps:
    @contextmanager
    def scope(self, like: Tensor) -> Iterator[None]:
        with paddle.no_grad(), ExitStack() as stack:
            # Paddle launches on the current device, wherever the operands are.
            if str(like.place) != str(framework._current_expected_place_()):
                stack.enter_context(framework._dygraph_place_guard(like.place))
            if core._get_amp_attrs()._amp_level != core.AmpLevel.O0:  # type: ignore[attr-defined]
                stack.enter_context(paddle.amp.auto_cast(enable=False))
            yield

    def full(self, shape: Sequence[int], value: float, dtype: str, like: Tensor) -> Tensor:
        return paddle._C_ops.full(list(shape), value, getattr(paddle, dtype), like.place)

    def arange(self, count: int, like: Tensor) -> Tensor:
        # paddle.arange reads its bounds back from the device.
        ones = self.full([count], 1, "int32", like)
        return self.cumsum(ones) - ones

    def is_dense(self, tensor: Tensor) -> bool:
        return bool(tensor.is_contiguous())

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return paddle._C_ops.cast(tensor, getattr(paddle, dtype))  # type: ignore[valid-type]

    def write(self, target: Tensor, source: Tensor) -> None:
        if target.element_size() == 1:  # Not every device knows every one-byte dtype.
            target, source = target.view(paddle.uint8), source.view(paddle.uint8)
        target[:] = source

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
        return paddle.where(condition, chosen, otherwise)

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return paddle.maximum(a, b)

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        return paddle.minimum(a, b)

    def max(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.max(axis, keepdim=True)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return paddle.concat(list(tensors), axis)

    def sum(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.sum(axis, keepdim=True)

    def cumsum(self, vector: Tensor) -> Tensor:
        return vector.cumsum(0, dtype="int32")

    def exp(self, tensor: Tensor) -> Tensor:
        return paddle.exp(tensor)

    def erf(self, tensor: Tensor) -> Tensor:
        return paddle.erf(tensor)

    def argsort(self, tensor: Tensor) -> Tensor:
        return self.cast(paddle.argsort(tensor, axis=-1, stable=True), "int32")

    def count_below(self, ascending: Tensor, values: Tensor) -> Tensor:
        return paddle.searchsorted(ascending, values, out_int32=True)

    def take(self, table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        if table.dtype == paddle.float16:  # which it cannot gather on the CPU
            return paddle.gather(table.view(paddle.int16), indices, axis).view(paddle.float16)
        return paddle.gather(table, indices, axis)

    def put(self, vector: Tensor, indices: Tensor, values: Tensor) -> Tensor:
        return paddle.scatter(vector, indices, values)

    def matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        return paddle.matmul(x, weight, transpose_y=True)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, columns: slice) -> Tensor:
        product = self.matmul(x, weight) if bias is None else self.matmul(x, weight) + bias
        if product.shape == y.shape:
            return product
        y[:, columns] = product
        return y
