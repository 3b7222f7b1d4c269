"""The MoT layers as Paddle layers."""

from paddle import Tensor

from paddle_impl import parallel
from paddle_impl.graphs.calls import recordable
from qlayers._layers import mot as layers


class _Routed:
    forward = recordable(layers.MoTMixin.forward)


class MoTLinear(_Routed, layers.ReplicatedMixin[Tensor], parallel.ReplicatedLinear):
    __doc__, _plain_type = layers.ReplicatedMixin.__doc__, parallel.ReplicatedLinear


class MoTMergedColumnParallelLinear(
    _Routed, layers.MergedColumnMixin[Tensor], parallel.MergedColumnParallelLinear
):
    __doc__, _plain_type = layers.MergedColumnMixin.__doc__, parallel.MergedColumnParallelLinear


class MoTQKVParallelLinear(_Routed, layers.QKVMixin[Tensor], parallel.QKVParallelLinear):
    __doc__, _plain_type = layers.QKVMixin.__doc__, parallel.QKVParallelLinear


class MoTRowParallelLinear(_Routed, layers.RowMixin[Tensor], parallel.RowParallelLinear):
    __doc__, _plain_type = layers.RowMixin.__doc__, parallel.RowParallelLinear
