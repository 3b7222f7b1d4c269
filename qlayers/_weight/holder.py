"""What every layer does for its weights: their parameters, state dicts, casts, moves and pickles."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Self

from qlayers._framework.modes import Modes
from qlayers._framework.protocol import Device, Framework, Models, Tensor
from qlayers._weight.spec import NAMES, State
from qlayers._weight.stamp import STAMP, Stamp, check_stamp, read_stamp, stamp_tensor
from qlayers._weight.weight import QuantizedWeight

States = dict[str, dict[str, Tensor]]  # each weight's state, by its stem
_omitted: ContextVar[frozenset[int]] = ContextVar("omitted", default=frozenset())


@contextmanager
def omitting_weights(layers: Iterable["WeightHolder"]) -> Iterator[None]:
    """Inside it, and in this thread alone, state dicts leave out the weights of these layers."""
    token = _omitted.set(frozenset(map(id, layers)))
    try:
        yield
    finally:
        _omitted.reset(token)


class WeightHolder:
    """A module whose parameters include the tensors of its weights, which the framework must leave alone.

    A weight's stem begins the names of its tensors. It is "w13_" or "w2_" in a MoE layer, and otherwise "".
    """

    _framework: ClassVar[Framework]
    _models: ClassVar[Models]
    _modes: ClassVar[Modes]
    _parameters: Any  # the module's own dict, which each framework types differently
    _registered: dict[str, Any]  # those of the parameters that belong to weights
    _input_dtype: str
    training: bool

    def _weights(self) -> dict[str, QuantizedWeight[Tensor]]:
        """By stem."""
        raise NotImplementedError

    def _convert_weights(self, device: Device, dtype: str) -> None:
        raise NotImplementedError

    def _finish_if_whole(self) -> None:
        """Called after a state dict, cast or move. Only a layer that is built empty has work to do."""

    @property
    def _device(self) -> Device:
        return next(iter(self._weights().values()))._device

    def _weight_parameters(self) -> dict[str, Tensor]:
        return {
            stem + name: t for stem, weight in self._weights().items() for name, t in weight._tensors.items()
        }

    def _presented(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The parameters that the framework is shown for these."""
        return tensors

    def _register_weight(self) -> None:
        tensors = self._presented(self._weight_parameters())
        for name in self._registered.keys() - tensors.keys():
            self._parameters.pop(name, None)
        self._parameters.update(tensors)
        self._registered = tensors

    def _check_parameters(self) -> None:
        for name, tensor in self._registered.items():
            if self._parameters.get(name) is not tensor:
                raise RuntimeError(
                    f"a quantized layer's {name} cannot be assigned, or offloaded by the layer's parent; "
                    "load a state dict into the layer"
                )

    def _other_parameters(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._parameters.items() if name not in self._registered}

    def _without_weights(self) -> Self:
        """A shallow copy for the framework to read. The layer stays as it is, for other threads."""
        view = object.__new__(type(self))
        vars(view).update(vars(self), _parameters=self._other_parameters())
        return view

    @contextmanager
    def _weights_hidden(self) -> Iterator[None]:
        """Lets the framework change the other parameters in its usual way."""
        everything, vars(self)["_parameters"] = self._parameters, self._other_parameters()
        try:
            yield
        finally:
            everything.update(self._parameters)  # It stays the same dict, as a `FusedMoE` may look in it.
            vars(self)["_parameters"] = everything
        self._finish_if_whole()

    @contextmanager
    def _converting(self, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Follows `.to()`, around the framework's own conversion of all else."""
        probe = convert(self._framework.empty((1,), self._input_dtype, self._device))
        self._convert_to(self._framework.device(probe), self._framework.dtype(probe))
        with self._weights_hidden():
            yield

    def _convert_to(self, device: Device, dtype: str) -> None:
        if (device, dtype) != (self._device, self._input_dtype):
            self._convert_weights(device, dtype)
            self._input_dtype = dtype
        self._register_weight()

    def _stamp(self, stem: str) -> Stamp | None:
        """For the state dict."""
        return self._expected_stamp(stem) if self._weights()[stem].config else None

    def _expected_stamp(self, stem: str) -> Stamp:
        return Stamp(self._weights()[stem]._stamp() or "floats")

    def _check_stamp(self, stem: str, found: Stamp | None, prefix: str) -> None:
        if found:
            check_stamp(found, self._expected_stamp(stem), prefix)

    def _commit(self) -> None:
        """Brings the parameters up to date, as another layer that shares a weight may have moved it."""
        self._check_parameters()
        self._register_weight()

    def _weight_state(self) -> dict[str, Tensor]:
        if id(self) in _omitted.get():
            return {}
        self._commit()
        state: dict[str, Tensor] = {}
        for stem, weight in self._weights().items():
            state |= {stem + name: tensor for name, tensor in weight.state_dict().items()}
            if stamp := self._stamp(stem):
                state[stem + STAMP] = stamp_tensor(self._framework, stamp)
        return state

    def _states_in(self, state: State, prefix: str) -> States:
        """What a state dict has for each weight, if it has anything."""
        found = {}
        for stem, weight in self._weights().items():
            names = (*NAMES, "bias", STAMP) if weight._spec.experts else (*NAMES, STAMP)
            own = found[stem] = {name: state[key] for name in names if (key := prefix + stem + name) in state}
            if f"{prefix}{stem}weight_shape" in state and "weight" in own and own["weight"].ndim == 3:
                own["weight"] = own["weight"].squeeze(-1)  # It is straight from our own checkpoint format.
        return {stem: own for stem, own in found.items() if own}

    def _load_states(self, states: States, prefix: str) -> None:
        """Loads all of them in place, or none."""
        tensors = {stem: {name: own[name] for name in own if name != STAMP} for stem, own in states.items()}
        for stem, state in states.items():
            stamp = read_stamp(self._framework, state[STAMP], prefix + stem) if STAMP in state else None
            self._check_stamp(stem, stamp, prefix + stem)
            self._check_state(stem, tensors[stem], prefix + stem)
        for stem, state in tensors.items():
            self._take_state(stem, state)
        self._register_weight()
        self._finish_if_whole()

    def _check_state(self, stem: str, state: State, prefix: str) -> None:
        self._weights()[stem]._check(state, prefix)

    def _take_state(self, stem: str, state: State) -> None:
        self._weights()[stem]._load(state)

    def __getstate__(self) -> dict[str, Any]:
        # Weights pickle themselves in the plain layout, which opens on any device.
        parameters = self._parameters | dict.fromkeys(self._registered)
        state = {name: value for name, value in vars(self).items() if name not in ("_siblings", "_scope")}
        return state | {"_parameters": parameters, "_registered": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_registered": dict.fromkeys(NAMES)})  # type: ignore[misc]
        self._register_weight()
        self._finish_if_whole()
