"""The tensor-parallel layers as Paddle classes."""

from paddle_impl.collectives import PaddleCollectives
from paddle_impl.graphs.calls import recordable
from paddle_impl.layers import Linear
from qlayers._parallel import layers


class _Parallel(layers.ParallelMixin, Linear):
    _collectives = PaddleCollectives()
    forward = recordable(layers.ParallelMixin.forward)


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
