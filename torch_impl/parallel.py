"""The tensor-parallel layers as Torch classes."""

from qlayers._parallel import layers
from torch_impl.collectives import TorchCollectives
from torch_impl.layers import Linear


class _Parallel(layers.ParallelMixin, Linear):
    _collectives = TorchCollectives()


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
