"""The tensor-parallel layers as Paddle layers."""

from paddle import Tensor

from paddle_impl.graphs.calls import recordable
from paddle_impl.layers import Linear, Loadable
from qlayers._layers import parallel as layers


class _Parallel(layers.ParallelMixin[Tensor], Loadable, Linear):
    forward = recordable(layers.ParallelMixin.forward)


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
