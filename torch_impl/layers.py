"""The layers as torch modules: conversions and state dicts."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from qlayers._layers.linear import LinearMixin
from torch_impl.graphs.ops import FRAMEWORK
from torch_impl.models import TorchModels
from torch_impl.modes import TorchModes


class Linear(LinearMixin, nn.Module):
    """A frozen linear layer over a quantized weight. Make one with `Linear.from_float`."""

    _framework = FRAMEWORK
    _models = TorchModels()
    _modes = TorchModes()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._converting(fn):
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._weight_state().items()})
        with self._weight_hidden():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = self._weight_in(state_dict, prefix)
        if not given:
            missing_keys.extend(prefix + name for name in self._weight._specs())
        else:
            try:
                self._load_weight(given, prefix)
            except (TypeError, ValueError) as error:
                error_msgs.append(str(error))
                return
        rest = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in given}
        with self._weight_hidden():
            super()._load_from_state_dict(
                rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
