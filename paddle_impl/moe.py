"""`FusedMoE` as a Paddle layer."""

from paddle import Tensor

from paddle_impl.graphs.calls import recordable
from paddle_impl.layers import Loadable
from qlayers._layers.moe.layer import MoEMixin


class FusedMoE(MoEMixin[Tensor], Loadable):
    __doc__ = MoEMixin.__doc__
    forward, select_experts = recordable(MoEMixin.forward), recordable(MoEMixin.select_experts)


class FusedExperts(FusedMoE):
    """Stands in for PaddleFormers' stacked experts, and is called as they are."""

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
        *,
        router_indices: Tensor | None = None,
        routing_weights: Tensor | None = None,
    ) -> Tensor:
        """gpt-oss gives the last two: its choices, and a weight for every expert."""
        if router_indices is not None and routing_weights is not None:
            top_k_index, top_k_weights = router_indices, routing_weights.take_along_axis(router_indices, 1)
        tokens = hidden_states.reshape([-1, self.hidden_size])
        y = super().forward(tokens, topk_ids=top_k_index, topk_weights=top_k_weights)
        return y.reshape(hidden_states.shape)
