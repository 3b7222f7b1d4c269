"""The collectives of `torch.distributed`."""

from typing import Any

import torch
from torch import Tensor, distributed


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
