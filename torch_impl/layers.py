"""The layers as torch modules: conversions and state dicts."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from qlayers._layers.deferred import Deferred, computed
from qlayers._layers.linear import LinearMixin
from qlayers._sharding.lifecycle import LifecycleMixin
from qlayers._weight.holder import WeightHolder
from qlayers._weight.spec import NAMES
from qlayers._weight.weight import QuantizedWeight
from qlayers._weight.writing import is_built_empty
from torch_impl.collectives import TorchCollectives
from torch_impl.graphs.ops import FRAMEWORK
from torch_impl.lazy import TorchLazy
from torch_impl.models import TorchModels, join_libraries
from torch_impl.modes import TorchModes, finish_loading
from torch_impl.weight import WeightTensor, traced_operands

_SHARDED = (
    "FSDP and other tools that shard or replace parameters cannot take a quantized layer. Leave its "
    "parameters out, as with fully_shard's ignored_params, or use the tensor-parallel layers of qlayers"
)


def _drops(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> bool:
    """Otherwise dropout returns x itself."""
    return training


class TorchDeferred(Deferred):
    """torch hands it every op that it is an operand of, a tensor's `+` included."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__) and len(args) == 2 and not kwargs:
            return args[0].__add__(args[1]) if isinstance(args[0], cls) else args[1].__radd__(args[0])
        if func is nn.functional.dropout and not _drops(*args, **kwargs or {}):
            return args[0]
        return func(*computed(args), **computed(kwargs or {}))


class Frozen(WeightHolder, nn.Module):
    """The base of every layer."""

    _framework, _models, _modes = FRAMEWORK, TorchModels(), TorchModes()
    _is_hf_initialized = True  # Otherwise transformers gives it random values, as it would an `nn.Linear`.

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        join_libraries()  # A layer may be put into a model by hand, or come from a pickle.
        return super().__new__(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self).get("_registered", {}).get(name)
        if own is not None and (hasattr(value, "placements") or hasattr(value, "_fsdp_flattened")):
            raise RuntimeError(_SHARDED)
        if isinstance(own, WeightTensor):
            own.data = value
            return
        super().__setattr__(name, value)
        if name == "_hf_hook":
            import_module("torch_impl.integrations.offloading").take_over(self, value)

    def __delattr__(self, name: str) -> None:
        if name in self._registered:
            raise RuntimeError(_SHARDED)
        super().__delattr__(name)

    def _check_parameters(self) -> None:
        if not is_compiling():  # `torch.export` puts fake tensors in their place.
            super()._check_parameters()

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


if TYPE_CHECKING:  # A checker would hold every subclass to the attributes and the forward of `nn.Linear`.
    _PassesAsLinear = nn.Module
else:

    class _PassesAsLinear(nn.Linear):
        def __init__(self) -> None:
            nn.Module.__init__(self)


class Linear(LinearMixin[Tensor], Frozen, _PassesAsLinear):
    __doc__, _deferred_type = LinearMixin.__doc__, TorchDeferred

    def _presented(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Those of an `nn.Linear`. A layer that is built empty lists its scales too, for their loaders."""
        weight = self._weight
        if weight.config is None and weight._spec.layer == "linear":
            return tensors
        floats: dict[str, Tensor] = {"weight": WeightTensor.of(self, weight, self._registered.get("weight"))}
        return tensors | floats if is_built_empty(self) else floats

    def _current_weight(self) -> QuantizedWeight[Tensor]:
        parameters = self._parameters
        if is_compiling():
            return traced_operands(parameters["weight"], self._weight)
        for name, tensor in self._registered.items():
            if parameters.get(name) is not tensor:
                self._check_parameters()
        return self._weight

    def __getattr__(self, name: str) -> Any:
        if name in NAMES and name not in self._parameters and name in self._weight._tensors:
            return self._weight._tensors[name]
        return super().__getattr__(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name in self._weight._tensors and name not in self._parameters:
            raise RuntimeError(f"a quantized layer's {name} cannot be assigned; load a state dict into it")
        super().register_parameter(name, param)
