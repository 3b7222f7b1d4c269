"""Steps with a backward pass of their own, such as the product with a frozen quantized weight."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from paddle_impl.memory.places import on_device_of
from paddle_impl.ops import full_precision

Forward = Callable[[Tensor, Tensor | None], Tensor]


class _Step(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Any
    ) -> Tensor:
        ctx.step, ctx.frozen = (
            backward,
            {i: t.stop_gradient for i, t in enumerate(inputs) if isinstance(t, Tensor)},
        )
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grads = ctx.step(grad)  # Paddle takes one for each tensor, and refuses any but None for a frozen one.
        return tuple(None if is_frozen else grads[index] for index, is_frozen in ctx.frozen.items())


def with_backward(
    forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Any, kept: tuple[Any, ...] = ()
) -> Tensor:
    versions = [(tensor, tensor.inplace_version) for tensor in kept if tensor is not None]

    def checked(grad: Tensor) -> Any:
        """A `PyLayer` does not check what it saves."""
        if any(tensor.inplace_version != version for tensor, version in versions):
            raise RuntimeError(
                "a tensor needed for gradient computation has been modified by an inplace operation"
            )
        return backward(grad, *kept)

    return _Step.apply(forward, checked, *inputs)


def float_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # On the CPU, Paddle has no 16-bit matmul.
    dtype = paddle.float32 if x.place.is_cpu_place() else x.dtype
    with on_device_of(x), full_precision(x):
        y = paddle.matmul(x.astype(dtype), weight.astype(dtype))
        return (y if bias is None else y + bias.astype(dtype)).astype(x.dtype)


def needs_gradient(x: Tensor, bias: Tensor | None) -> bool:
    frozen = getattr(x, "stop_gradient", True) and getattr(bias, "stop_gradient", True)
    return not frozen and paddle.is_grad_enabled()


def with_gradient(
    forward: Forward, dequantize: Callable[[str], Tensor], x: Tensor, bias: Tensor | None
) -> Tensor:
    for_x, for_bias = needs_gradient(x, None), bias is not None and not bias.stop_gradient

    def backward(grad: Tensor) -> list[Tensor | None]:
        grad_x = float_matmul(grad, dequantize(str(grad.dtype).removeprefix("paddle.")).T) if for_x else None
        with on_device_of(grad):
            rows = grad.cast("float32").reshape([-1, grad.shape[-1]]) if for_bias else None
            return [grad_x, None if rows is None else rows.sum(0).cast(grad.dtype)]

    return with_backward(forward, backward, x, bias)
