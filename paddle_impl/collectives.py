"""The collectives of `paddle.distributed`."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, distributed

Step = Callable[[Tensor], Tensor]


class _WithBackward(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, steps: tuple[Step, Step]) -> Tensor:
        forward, ctx.step = steps
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.step(grad)


class PaddleCollectives:
    def place(self, group: Any) -> tuple[int, int] | None:
        if group is None and not distributed.is_initialized():
            return None
        group = distributed.get_group() if group is None else group
        return group.rank, group.nranks

    def all_reduce(self, tensor: Tensor, group: Any) -> None:
        distributed.all_reduce(tensor, group=group)

    def all_gather(self, tensor: Tensor, group: Any) -> list[Tensor]:
        ranks: list[Tensor] = []
        distributed.all_gather(ranks, tensor, group=group)
        return ranks

    def with_backward(self, forward: Step, backward: Step, x: Tensor) -> Tensor:
        return _WithBackward.apply(x, (forward, backward))
