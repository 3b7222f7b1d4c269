"""Paddle's spelling of the ops that the `framework` back end computes with."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import paddle
from paddle import Tensor
from paddle.base import core

from paddle_impl.memory.places import on_device_of
from paddle_impl.memory.views import contiguous, reinterpret
from qlayers._framework.ops import Index

_XPU_FLOAT, _SETTING_VARIABLE = "XPU_PADDLE_FC_FLOAT", threading.Lock()
_LANES = 16  # float32 values in a CPU's widest vector


class PaddleOps:
    @contextmanager
    def scope(self, like: Tensor) -> Iterator[None]:
        with paddle.no_grad(), on_device_of(like), ExitStack() as stack:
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

    def rows(self, tensor: Tensor, rows: slice) -> Tensor:
        return tensor._slice(rows.start, rows.stop)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return paddle._C_ops.cast(tensor, getattr(paddle, dtype))  # type: ignore[valid-type]

    def write(self, target: Tensor, source: Tensor, at: Index = ()) -> None:
        if target.element_size() == 1:  # Not every device knows every one-byte dtype.
            target, source = reinterpret(target, paddle.uint8), reinterpret(source, paddle.uint8)
        if isinstance(at, int | slice) and target.is_contiguous():
            target, at = self.rows(target, at if isinstance(at, slice) else slice(at, at + 1)), ()
        if at == () and target.is_contiguous():  # XPU cannot assign to a slice of bytes, but can copy them.
            target.detach().copy_(contiguous(source), False)  # type: ignore[call-arg]
        else:
            target[slice(None) if at == () else at] = source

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
        if not (tensor.place.is_cpu_place() and (short := -int(tensor.size) % _LANES)):
            return paddle.exp(tensor)
        # Values that do not fill a vector would take other code, and so depend on their place in the batch.
        filled = paddle.concat([tensor.reshape([-1]), self.full([short], 0, "float32", tensor)])
        return paddle.exp(filled)[:-short].reshape(tensor.shape)

    def gelu(self, tensor: Tensor) -> Tensor:
        return paddle.nn.functional.gelu(tensor)

    def argsort(self, tensor: Tensor) -> Tensor:
        return self.cast(paddle.argsort(tensor, axis=-1, stable=True), "int32")

    def count_below(self, ascending: Tensor, values: Tensor) -> Tensor:
        # XPU has no searchsorted.
        return self.cast(ascending < values.reshape([-1, 1]), "int32").sum(1, dtype="int32")

    def take(self, table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        if table.element_size() == 1:
            carrier = paddle.int8  # which is the only byte that XPU gathers
        elif table.dtype == paddle.float16 and table.place.is_cpu_place():
            carrier = paddle.bfloat16
        else:
            return paddle.gather(table, indices, axis)
        return reinterpret(paddle.gather(reinterpret(table, carrier), indices, axis), table.dtype)

    def put(self, vector: Tensor, indices: Tensor, values: Tensor) -> Tensor:
        return paddle.scatter(vector, indices, values)

    def matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        sums = _product(x, weight)
        return sums if sums.dtype == paddle.float32 else self.cast(sums, "float32")

    def scale_rows(self, matrix: Tensor, scales: Tensor) -> Tensor:
        return matrix * scales

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, columns: slice) -> Tensor:
        product = _product(x, weight) if bias is None else _product(x, weight) + bias
        if product.shape == y.shape:
            return product
        y[:, columns] = product
        return y

    def widens(self, like: Tensor) -> bool:
        return False


def _product(x: Tensor, weight: Tensor) -> Tensor:
    with full_precision(x):
        return paddle.matmul(x, weight, transpose_y=True)


@contextmanager
def full_precision(x: Tensor) -> Iterator[None]:
    """XPU multiplies float32 in TF32 or in 16-bit integers, unless a variable is set during the launch."""
    if x.dtype != paddle.float32 or not x.place.is_xpu_place():
        yield
        return
    with _SETTING_VARIABLE:
        users_own = _XPU_FLOAT in os.environ
        os.environ.setdefault(_XPU_FLOAT, "1")
        try:
            yield
        finally:
            if not users_own:
                del os.environ[_XPU_FLOAT]
