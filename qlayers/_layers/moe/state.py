"""The state dict of a `FusedMoE`, and what casts, moves and copies do to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from qlayers._framework.protocol import Tensor, float_dtype
from qlayers._layers.moe.loading import ExpertLoadingMixin
from qlayers._weight.spec import NAMES, State
from qlayers._weight.stamp import STAMP


class ExpertStateMixin(ExpertLoadingMixin):
    @contextmanager
    def _converting(self, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Follows `.to()`, around the framework's own conversion of the shared experts."""
        framework, now = self._framework, (self._device, self._projections["w13_"].spec.dtype)
        probe = convert(framework.empty((1,), now[1], now[0]))
        if (wanted := (framework.device(probe), float_dtype(framework, "dtype", probe.dtype))) != now:
            self._convert(*wanted)
        with self._weight_hidden():
            yield
        self._finish_if_whole()

    def _weight_state(self) -> dict[str, Tensor]:
        self._check_parameters()
        return {
            start + name: tensor
            for start, projection in self._projections.items()
            for name, tensor in projection.state().items()
        }

    def _states_in(self, state: State, prefix: str) -> dict[str, dict[str, Tensor]]:
        """What a state dict has for each projection, if it has anything."""
        found = {
            start: {
                name: state[key]
                for name in (*NAMES, "bias", STAMP)
                if (key := prefix + start + name) in state
            }
            for start in self._projections
        }
        return {start: own for start, own in found.items() if own}

    def _load_states(self, states: dict[str, dict[str, Tensor]], prefix: str) -> None:
        """All of them or none."""
        for start, state in states.items():
            self._projections[start].check_state(state, prefix + start)
        for start, state in states.items():
            self._materialize(self._framework.device(state["weight"]), prefix + start + "weight")
            self._projections[start].take_state(state)
            self._tenants = {}  # the state dict knows only places
        self._register()
        self._finish_if_whole()

    @contextmanager
    def _weight_hidden(self) -> Iterator[None]:
        """Lets the framework treat any other parameter, and the shared experts, in its usual way."""
        everything = self._parameters
        vars(self)["_parameters"] = self._other_parameters()
        try:
            yield
        finally:
            vars(self)["_parameters"] = {**everything, **self._parameters}

    def _other_parameters(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._parameters.items() if name not in self._registered}

    def __getstate__(self) -> dict[str, Any]:
        # The projections pickle themselves, and the rest is made anew on whichever device they open.
        derived: dict[str, Any] = {"_registered": {}, "_expert_map": None, "_pending": True}
        return {**vars(self), "_parameters": self._other_parameters(), **derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_tenants": {}, **state})  # type: ignore[misc]
        self._register()
        self._finish_if_whole()
