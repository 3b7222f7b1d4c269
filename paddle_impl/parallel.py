"""The tensor-parallel layers as Paddle classes."""

from typing import Any

from paddle_impl.collectives import PaddleCollectives
from paddle_impl.graphs.calls import recordable
from paddle_impl.layers import Linear
from paddle_impl.lazy import Deferring
from qlayers._layers import parallel as layers


class _Parallel(Deferring, layers.ParallelMixin, Linear):
    _collectives = PaddleCollectives()
    forward = recordable(layers.ParallelMixin.forward)

    def _apply(self, func: Any, device: Any, *others: Any, **options: Any) -> None:
        self._allocate_on(device)
        super()._apply(func, device, *others, **options)


class ReplicatedLinear(layers.ReplicatedMixin, _Parallel):
    """Every rank holds the whole weight."""


class ColumnParallelLinear(layers.ColumnMixin, _Parallel):
    """Each rank computes some of the outputs."""


class MergedColumnParallelLinear(layers.MergedColumnMixin, ColumnParallelLinear):
    """Several column-parallel layers over one input, such as gate and up, in one product."""


class QKVParallelLinear(layers.QKVMixin, ColumnParallelLinear):
    """Attention's three projections in one product. Each rank computes some of the heads."""


class RowParallelLinear(layers.RowMixin, _Parallel):
    """Each rank takes some of the inputs, and the ranks' results are summed."""
