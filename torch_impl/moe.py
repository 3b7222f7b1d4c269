"""`FusedMoE` as a torch module."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import disable, is_compiling

from qlayers._moe.forward import NO_GRADIENT
from qlayers._moe.layer import MoEMixin
from torch_impl.collectives import TorchCollectives
from torch_impl.layers import Linear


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
    _refusing_backward = _RefusingBackward.apply

    def forward(self, *arguments: Any, **options: Any) -> Tensor:
        # Dynamo cannot follow raw pointers, so the graph breaks around the layer.
        run = disable(MoEMixin.forward) if is_compiling() else MoEMixin.forward
        return run(self, *arguments, **options)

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
