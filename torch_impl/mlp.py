"""The gated MLPs as torch modules."""

from torch import Tensor, nn

from qlayers._layers import mlp as layers
from torch_impl import mot, parallel


class GatedMLP(layers.GatedMLPMixin[Tensor], nn.Module):
    __doc__ = layers.GatedMLPMixin.__doc__
    _first_type, _second_type = parallel.MergedColumnParallelLinear, parallel.RowParallelLinear


class MoTGatedMLP(layers.MoTGatedMLPMixin[Tensor], nn.Module):
    __doc__ = layers.MoTGatedMLPMixin.__doc__
    _first_type, _second_type = mot.MoTMergedColumnParallelLinear, mot.MoTRowParallelLinear
