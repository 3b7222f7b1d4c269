"""`FusedMoE` as a Paddle layer."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_impl.collectives import PaddleCollectives
from paddle_impl.graphs.calls import recordable
from paddle_impl.layers import Linear, _divert_set_value
from paddle_impl.lazy import Deferring
from qlayers._layers.moe.forward import NO_GRADIENT
from qlayers._layers.moe.layer import MoEMixin


class _RefusingBackward(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:  # type: ignore[override]
        raise NotImplementedError(NO_GRADIENT)


class FusedMoE(Deferring, MoEMixin, nn.Layer):
    """A frozen mixture of gated experts, with its routing."""

    _framework, _models, _collectives = Linear._framework, Linear._models, PaddleCollectives()
    _refusing_backward = _RefusingBackward.apply
    _modes = Linear._modes
    forward, select_experts = recordable(MoEMixin.forward), recordable(MoEMixin.select_experts)

    def _apply(
        self, func: Any, device: Any, dtype: Any, blocking: Any, include_sublayers: bool = True
    ) -> None:
        self._allocate_on(device)
        with self._converting(lambda tensor: func(tensor, device, dtype, blocking)):
            super()._apply(func, device, dtype, blocking, include_sublayers)

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        keep_vars: bool = True,
    ) -> Any:
        prefix, destination = structured_name_prefix, OrderedDict() if destination is None else destination
        for start, state in self._states_in(self._weight_state(), "").items():
            if not use_hook:  # as `set_state_dict` asks, to find where values go
                _divert_set_value(state, partial(self._load_arrived, prefix, start))
            # The codes come last, when all that belongs with them has arrived.
            destination.update({prefix + start + name: state[name] for name in reversed(state)})
        with self._weight_hidden():
            return super()._state_dict_impl(
                destination, include_sublayers, prefix, include_non_persistable_buffer, use_hook, keep_vars
            )

    def _load_arrived(self, prefix: str, start: str, state: dict[str, Tensor]) -> None:
        self._load_states({start: state}, prefix)
