"""The gated MLPs as Paddle layers."""

from paddle import Tensor, nn

from paddle_impl import mot, parallel
from paddle_impl.graphs.calls import recordable
from qlayers._layers import mlp as layers


class GatedMLP(layers.GatedMLPMixin[Tensor], nn.Layer):
    __doc__, forward = layers.GatedMLPMixin.__doc__, recordable(layers.GatedMLPMixin.forward)
    _first_type, _second_type = parallel.MergedColumnParallelLinear, parallel.RowParallelLinear


class MoTGatedMLP(layers.MoTGatedMLPMixin[Tensor], nn.Layer):
    __doc__, forward = layers.MoTGatedMLPMixin.__doc__, recordable(layers.MoTGatedMLPMixin.forward)
    _first_type, _second_type = mot.MoTMergedColumnParallelLinear, mot.MoTRowParallelLinear
