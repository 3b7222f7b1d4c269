"""The collectives of `paddle.distributed`."""

from typing import Any

from paddle import Tensor, distributed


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
