"""The layers as Paddle layers: conversions and state dicts."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import paddle
from paddle import Tensor, nn

from paddle_impl import weight as floats
from paddle_impl.collectives import PaddleCollectives
from paddle_impl.framework import PaddleFramework
from paddle_impl.graphs.calls import hide_from_translator, recordable
from paddle_impl.graphs.ops import NOT_SAVED
from paddle_impl.lazy import PaddleLazy
from paddle_impl.memory.views import reinterpret
from paddle_impl.models import PaddleModels, join_paddleformers
from paddle_impl.modes import PaddleModes
from qlayers._layers.linear import LinearMixin
from qlayers._sharding.lifecycle import LifecycleMixin
from qlayers._weight.holder import WeightHolder
from qlayers._weight.stamp import STAMP
from qlayers._weight.weight import QuantizedWeight
from qlayers._weight.writing import is_built_empty


class Frozen(WeightHolder, nn.Layer):
    """The base of every layer."""

    _framework, _models, _modes = PaddleFramework(), PaddleModels(), PaddleModes()

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        join_paddleformers("saving")  # A layer may be put into a model by hand, or come from a pickle.
        return super().__new__(cls)

    def _apply(
        self, func: Any, device: Any, dtype: Any, blocking: Any, include_sublayers: bool = True
    ) -> None:
        with self._converting(lambda tensor: func(tensor, device, dtype, blocking)):
            super()._apply(func, device, dtype, blocking, include_sublayers)

    def set_state_dict(self, state_dict: Any, use_structured_name: bool = True) -> Any:
        # With no stamp to refuse, Paddle would pass over a tensor too many, such as zero points.
        for stem, given in self._states_in(state_dict, "").items():
            if STAMP not in given:
                self._weights()[stem]._check_names(given, stem)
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
        if not paddle.in_dynamic_mode():  # Only `jit.save` asks so, and reading a tensor would then crash.
            raise NotImplementedError(NOT_SAVED)
        prefix, destination = structured_name_prefix, OrderedDict() if destination is None else destination
        for stem, state in self._states_in(self._weight_state(), "").items():
            if not use_hook:  # This is how `set_state_dict` asks, to find where values go.
                _divert_set_value(state, partial(self._load_arrived, prefix, stem))
            # The codes come last, when all that belongs with them has arrived.
            destination.update({prefix + stem + name: state[name] for name in reversed(state)})
        return super(Frozen, self._without_weights())._state_dict_impl(
            destination, include_sublayers, prefix, include_non_persistable_buffer, use_hook, keep_vars
        )

    def _load_arrived(self, prefix: str, stem: str, state: dict[str, Tensor]) -> None:
        self._load_states({stem: state}, prefix)


class Loadable(LifecycleMixin, Frozen):
    """The base of those that are built empty. Paddle can neither convert nor pickle what has no memory."""

    _collectives, _lazy = PaddleCollectives(), PaddleLazy()

    def _allocate_on(self: Any, place: Any = None) -> None:
        framework = self._framework
        self._allocate(framework.default_device() if place is None else framework.named_device(place))

    def _apply(self, func: Any, device: Any, *others: Any, **options: Any) -> None:
        self._allocate_on(device)
        super()._apply(func, device, *others, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._allocate_on()
        return super().__reduce_ex__(protocol)


class _PassesAsLinear(nn.Linear):
    def __init__(self) -> None:
        nn.Layer.__init__(self)


class Linear(LinearMixin[Tensor], Frozen, _PassesAsLinear):
    __doc__, forward = LinearMixin.__doc__, recordable(LinearMixin.forward)

    @recordable
    def _joined_product(self, x: Any, layers: Any, gate: Any) -> Tensor:
        for layer in layers:
            layer._current_weight()
        return LinearMixin._joined_product(self, x, layers, gate)

    def _reads_as_floats(self, name: str) -> bool:
        """A layer that is built empty is loaded through its parameter, and so goes on showing that."""
        return name == "weight" and self.quant_config is not None and not is_built_empty(self)

    def __getattr__(self, name: str) -> Any:
        return floats.read(self) if self._reads_as_floats(name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._reads_as_floats(name):
            floats.assign(self, value)
        else:
            super().__setattr__(name, value)

    def _current_weight(self) -> QuantizedWeight[Tensor]:
        if witness := self._weight.__dict__.get("_witness"):
            witness.check(self._weight)
        return super()._current_weight()

    def _weight_state(self) -> dict[str, Tensor]:
        self._current_weight()
        return super()._weight_state()

    def __getstate__(self) -> dict[str, Any]:
        self._current_weight()
        return super().__getstate__()


hide_from_translator(Linear, Linear._reads_as_floats)


def _divert_set_value(state: dict[str, Tensor], load: Callable[[dict[str, Tensor]], None]) -> None:
    """Paddle loads tensor by tensor and skips any that does not fit. A weight must load whole."""
    arrived: dict[str, Tensor] = {}
    dtypes = {name: tensor.dtype for name, tensor in state.items()}

    def receiver(name: str) -> Callable[[Any], None]:
        def set_value(value: Any) -> None:
            tensor = value if isinstance(value, Tensor) else paddle.to_tensor(value)
            # paddle.load gives FP8 back as int8.
            lost_dtype = tensor.dtype == paddle.int8 and dtypes[name] == paddle.float8_e4m3fn
            arrived[name] = reinterpret(tensor, dtypes[name]) if lost_dtype else tensor
            if name == "weight":
                load(arrived)

        return set_value

    for name, tensor in state.items():
        tensor.set_value = receiver(name)  # type: ignore[method-assign, assignment]
