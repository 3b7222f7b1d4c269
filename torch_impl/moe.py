"""`FusedMoE` as a torch module."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from qlayers._engines.engine import Engine
from qlayers._layers.moe.layer import MoEMixin
from qlayers._ops.steps import Mixture, Router, choose, mix
from torch_impl.graphs.moe import refusing_backward, traced_mix, traced_route
from torch_impl.layers import Loadable


class FusedMoE(MoEMixin[Tensor], Loadable):
    __doc__ = MoEMixin.__doc__

    def _refusing_backward(self, compute: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        if is_compiling():
            return refusing_backward(compute().detach(), list(inputs))
        return super()._refusing_backward(
            lambda: compute().detach(), *inputs
        )  # A view cannot change in place.

    def _route(self, engine: Engine, router: Router, *operands: Any) -> tuple[Tensor, Tensor]:
        if is_compiling():
            return traced_route(self._sharded["w13_"].weight, router, *operands)
        return choose(engine, router, *operands)

    def _mix(self, mixture: Mixture, *operands: Any) -> Tensor:
        if is_compiling():
            return traced_mix([sharded.weight for sharded in self._sharded.values()], mixture, *operands)
        return mix(mixture, *operands)


class FusedExperts(FusedMoE):
    """Stands in for transformers' fused experts, and is called as they are."""

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        return super().forward(hidden_states, topk_ids=top_k_index, topk_weights=top_k_weights)
