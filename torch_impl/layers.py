"""The layers as torch modules: conversions and state dicts."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from qlayers._layers.linear import LinearMixin
from qlayers._sharding.lifecycle import LifecycleMixin
from qlayers._weight.holder import WeightHolder
from torch_impl.collectives import TorchCollectives
from torch_impl.graphs.ops import FRAMEWORK
from torch_impl.lazy import TorchLazy
from torch_impl.models import TorchModels
from torch_impl.modes import TorchModes, finish_loading


class Frozen(WeightHolder, nn.Module):
    """The base of every layer."""

    _framework, _models, _modes = FRAMEWORK, TorchModels(), TorchModes()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._converting(fn):
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._weight_state().items()})
        super(Frozen, self._without_weights())._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        (_, _, missing_keys, _, error_msgs), states = rest, self._states_in(state_dict, prefix)
        for stem, weight in self._weights().items():
            missing_keys += [] if stem in states else [prefix + stem + name for name in weight._specs()]
        try:
            self._load_states(states, prefix)
        except (TypeError, ValueError) as error:
            error_msgs.append(str(error))
            return
        taken = {prefix + stem + name for stem, state in states.items() for name in state}
        with self._weights_hidden():
            super()._load_from_state_dict(
                {k: v for k, v in state_dict.items() if k not in taken}, prefix, *rest
            )


class Loadable(LifecycleMixin, Frozen):
    """The base of those that are built empty."""

    _collectives, _lazy = TorchCollectives(), TorchLazy()

    def _finish_loading(self) -> None:
        finish_loading(super()._finish_loading)


class Linear(LinearMixin[Tensor], Frozen):
    __doc__ = LinearMixin.__doc__
