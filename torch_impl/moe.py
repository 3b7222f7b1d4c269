"""`FusedMoE` as a torch module."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from qlayers._engines.engine import Engine
from qlayers._layers.moe.forward import NO_GRADIENT
from qlayers._layers.moe.layer import MoEMixin
from qlayers._ops.steps import Mixture, Router, choose, mix
from torch_impl.collectives import TorchCollectives
from torch_impl.graphs.moe import refusing_backward, traced_mix, traced_route
from torch_impl.layers import Linear
from torch_impl.lazy import TorchLazy
from torch_impl.modes import finish_loading


class _RefusingBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        return compute().detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError(NO_GRADIENT)


class FusedMoE(MoEMixin, nn.Module):
    """A frozen mixture of gated experts, with its routing."""

    _framework, _models, _collectives = Linear._framework, Linear._models, TorchCollectives()
    _modes, _lazy = Linear._modes, TorchLazy()

    def process_weights_after_loading(self) -> None:
        """Makes all that was loaded take effect, or raises RuntimeError naming what has not come."""
        finish_loading(super().process_weights_after_loading)

    @staticmethod
    def _refusing_backward(compute: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        if is_compiling():
            return refusing_backward(compute().detach(), list(inputs))
        return _RefusingBackward.apply(compute, *inputs)

    def _route(self, engine: Engine, router: Router, *operands: Any) -> tuple[Tensor, Tensor]:
        if is_compiling():
            return traced_route(self._projections["w13_"].stack, router, *operands)
        return choose(engine, router, *operands)

    def _mix(self, mixture: Mixture, *operands: Any) -> Tensor:
        if is_compiling():
            return traced_mix([p.stack.form for p in self._projections.values()], mixture, *operands)
        return mix(mixture, *operands)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._converting(fn):
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._weight_state().items()})
        with self._weight_hidden():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        _, _, missing_keys, _, error_msgs = rest
        states = self._states_in(state_dict, prefix)
        missing_keys += [prefix + name for name in self._registered if not name.startswith(tuple(states))]
        try:
            self._load_states(states, prefix)
        except (TypeError, ValueError) as error:
            error_msgs.append(str(error))
        taken = {prefix + start + name for start, state in states.items() for name in state}
        others = {key: value for key, value in state_dict.items() if key not in taken}
        with self._weight_hidden():
            super()._load_from_state_dict(others, prefix, *rest)


class FusedExperts(FusedMoE):
    """Stands in for transformers' fused experts, and is called as they are."""

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        return super().forward(hidden_states, topk_ids=top_k_index, topk_weights=top_k_weights)
