"""Steps with a backward pass of their own, such as the product with a frozen quantized weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Forward = Callable[[Tensor, Tensor | None], Tensor]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: Callable[..., Tensor], backward: Callable[..., Any], kept: Any, *inputs: Any
    ) -> Tensor:
        ctx.step = backward
        ctx.save_for_backward(*kept)
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.step(grad, *ctx.saved_tensors)


def with_backward(
    forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Any, kept: tuple[Any, ...] = ()
) -> Tensor:
    return _Step.apply(forward, backward, kept, *inputs)


def needs_gradient(x: Tensor, bias: Tensor | None) -> bool:
    wanted = getattr(x, "requires_grad", False) or getattr(bias, "requires_grad", False)
    return wanted and torch.is_grad_enabled() and isinstance(x, Tensor)


def with_gradient(
    forward: Forward, dequantize: Callable[[str], Tensor], x: Tensor, bias: Tensor | None
) -> Tensor:
    for_x, for_bias = x.requires_grad, bias is not None and bias.requires_grad

    def backward(grad: Tensor) -> list[Tensor | None]:
        grad_x = grad @ dequantize(str(grad.dtype).removeprefix("torch.")) if for_x else None
        return [grad_x, grad.reshape(-1, grad.shape[-1]).sum(0) if for_bias else None]

    return with_backward(lambda x, bias: forward(x.detach(), bias), backward, x, bias)
