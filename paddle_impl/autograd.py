"""Gradients through a frozen quantized weight."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

Forward = Callable[[Tensor, Tensor | None], Tensor]


class _FrozenLinear(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, forward: Forward, dequantize: Callable[[str], Tensor], x: Tensor, bias: Any
    ) -> Tensor:
        ctx.dequantize = dequantize
        ctx.wanted = [not tensor.stop_gradient for tensor in (x, bias) if isinstance(tensor, Tensor)]
        return forward(x, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        for_x, *for_bias = ctx.wanted
        grads = [
            float_matmul(grad, ctx.dequantize(str(grad.dtype).removeprefix("paddle.")).T) if for_x else None
        ]
        for wanted in for_bias:
            grads.append(
                grad.cast("float32").reshape([-1, grad.shape[-1]]).sum(0).cast(grad.dtype) if wanted else None
            )
        return tuple(grads)


def float_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # On the CPU, Paddle has no 16-bit matmul.
    dtype = paddle.float32 if x.place.is_cpu_place() else x.dtype
    y = paddle.matmul(x.astype(dtype), weight.astype(dtype))
    return (y if bias is None else y + bias.astype(dtype)).astype(x.dtype)


def needs_gradient(x: Tensor, bias: Tensor | None) -> bool:
    frozen = getattr(x, "stop_gradient", True) and getattr(bias, "stop_gradient", True)
    return not frozen and paddle.is_grad_enabled()


def with_gradient(
    forward: Forward, dequantize: Callable[[str], Tensor], x: Tensor, bias: Tensor | None
) -> Tensor:
    return _FrozenLinear.apply(forward, dequantize, x, bias)
