"""The tensor-parallel layers as torch modules."""

from torch import Tensor

from qlayers._layers import parallel as layers
from torch_impl.layers import Linear, Loadable


class _Parallel(layers.ParallelMixin[Tensor], Loadable, Linear):
    """Each is a `Linear` over one rank's share of the weight."""


class ReplicatedLinear(layers.ReplicatedMixin[Tensor], _Parallel):
    __doc__ = layers.ReplicatedMixin.__doc__


class ColumnParallelLinear(layers.ColumnMixin[Tensor], _Parallel):
    __doc__ = layers.ColumnMixin.__doc__


class MergedColumnParallelLinear(layers.MergedColumnMixin[Tensor], ColumnParallelLinear):
    __doc__ = layers.MergedColumnMixin.__doc__


class QKVParallelLinear(layers.QKVMixin[Tensor], ColumnParallelLinear):
    __doc__ = layers.QKVMixin.__doc__


class RowParallelLinear(layers.RowMixin[Tensor], _Parallel):
    __doc__ = layers.RowMixin.__doc__
