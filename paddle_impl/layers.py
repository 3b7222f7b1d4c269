"""The layers as Paddle layers: conversions and state dicts."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_impl.framework import PaddleFramework
from paddle_impl.graphs.calls import recordable
from paddle_impl.models import PaddleModels
from paddle_impl.modes import PaddleModes
from qlayers._layers.linear import LinearMixin
from qlayers._weight.stamp import STAMP


class Linear(LinearMixin, nn.Layer):
    """A frozen linear layer over a quantized weight. Make one with `Linear.from_float`."""

    _framework = PaddleFramework()
    _models = PaddleModels()
    _modes = PaddleModes()
    forward = recordable(LinearMixin.forward)

    def _apply(
        self, func: Any, device: Any, dtype: Any, blocking: Any, include_sublayers: bool = True
    ) -> None:
        with self._converting(lambda tensor: func(tensor, device, dtype, blocking)):
            super()._apply(func, device, dtype, blocking, include_sublayers)

    def set_state_dict(self, state_dict: Any, use_structured_name: bool = True) -> Any:
        # With no stamp to refuse, Paddle would pass over a tensor too many, such as zero points.
        given = self._weight_in(state_dict, "")
        if given and STAMP not in given:
            self._weight._check_names(given, "")
        return super().set_state_dict(state_dict, use_structured_name)

    set_dict = load_dict = set_state_dict

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        keep_vars: bool = True,
    ) -> Any:
        prefix = structured_name_prefix
        destination = OrderedDict() if destination is None else destination
        state = self._weight_state()
        if not use_hook:  # as `set_state_dict` asks, to find where values go
            _divert_set_value(state, lambda arrived: self._load_weight(arrived, prefix))
        # The codes come last, when all that belongs with them has arrived.
        destination.update({prefix + name: state[name] for name in reversed(state)})
        with self._weight_hidden():
            return super()._state_dict_impl(
                destination, include_sublayers, prefix, include_non_persistable_buffer, use_hook, keep_vars
            )


def _divert_set_value(state: dict[str, Tensor], load: Callable[[dict[str, Tensor]], None]) -> None:
    """Paddle loads tensor by tensor and skips any that does not fit. A weight must load whole."""
    arrived: dict[str, Tensor] = {}
    dtypes = {name: tensor.dtype for name, tensor in state.items()}

    def receiver(name: str) -> Callable[[Any], None]:
        def set_value(value: Any) -> None:
            tensor = value if isinstance(value, Tensor) else paddle.to_tensor(value)
            # paddle.load gives FP8 back as int8.
            lost_dtype = tensor.dtype == paddle.int8 and dtypes[name] == paddle.float8_e4m3fn
            arrived[name] = tensor.view(dtypes[name]) if lost_dtype else tensor
            if name == "weight":
                load(arrived)

        return set_value

    for name, tensor in state.items():
        tensor.set_value = receiver(name)  # type: ignore[method-assign, assignment]
