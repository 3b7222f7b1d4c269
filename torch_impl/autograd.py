"""Gradients through a frozen quantized weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Forward = Callable[[Tensor, Tensor | None], Tensor]


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: Forward, dequantize: Callable[[str], Tensor], x: Tensor, bias: Any
    ) -> Tensor:
        ctx.dequantize = dequantize
        return forward(x.detach(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, _, for_x, for_bias = ctx.needs_input_grad
        grad_x = grad @ ctx.dequantize(str(grad.dtype).removeprefix("torch.")) if for_x else None
        return None, None, grad_x, grad.reshape(-1, grad.shape[-1]).sum(0) if for_bias else None


def needs_gradient(x: Tensor, bias: Tensor | None) -> bool:
    wanted = getattr(x, "requires_grad", False) or getattr(bias, "requires_grad", False)
    return wanted and torch.is_grad_enabled() and isinstance(x, Tensor)


def with_gradient(
    forward: Forward, dequantize: Callable[[str], Tensor], x: Tensor, bias: Tensor | None
) -> Tensor:
    return _FrozenLinear.apply(forward, dequantize, x, bias)
