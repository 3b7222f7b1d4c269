"""The collectives of `torch.distributed`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

Step = Callable[[Tensor], Tensor]


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Step, backward: Step, x: Tensor) -> Tensor:
        ctx.step = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, ctx.step(grad)


class TorchCollectives:
    def place(self, group: Any) -> tuple[int, int] | None:
        if not (distributed.is_available() and distributed.is_initialized()):
            return None
        return distributed.get_rank(group), distributed.get_world_size(group)

    def all_reduce(self, tensor: Tensor, group: Any) -> None:
        distributed.all_reduce(tensor, group=group)

    def all_gather(self, tensor: Tensor, group: Any) -> list[Tensor]:
        ranks = [torch.empty_like(tensor) for _ in range(distributed.get_world_size(group))]
        distributed.all_gather(ranks, tensor, group=group)
        return ranks

    def with_backward(self, forward: Step, backward: Step, x: Tensor) -> Tensor:
        return _WithBackward.apply(forward, backward, x)
