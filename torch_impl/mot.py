"""The MoT layers as torch modules."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from qlayers._layers import mot as layers
from qlayers._layers.mot_matmul import routed_linear
from torch_impl import parallel
from torch_impl.graphs.linear import traced_routed_linear


class _Routed:
    @staticmethod
    def _routed_linear(*operands: Any) -> tuple[Tensor, Tensor]:
        return (traced_routed_linear if is_compiling() else routed_linear)(*operands)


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
