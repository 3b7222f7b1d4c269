"""`FusedMoE` as a Paddle layer."""

from paddle import Tensor

from paddle_impl.graphs.calls import recordable
from paddle_impl.layers import Loadable
from qlayers._layers.moe.layer import MoEMixin


class FusedMoE(MoEMixin[Tensor], Loadable):
    __doc__ = MoEMixin.__doc__
    forward, select_experts = recordable(MoEMixin.forward), recordable(MoEMixin.select_experts)
