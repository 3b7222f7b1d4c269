"""The weights of a MoE layer's experts."""

from functools import partial
from math import nan
from typing import Any

from qlayers._framework.protocol import (
    Device,
    Tensor,
    fill,
    item,
)
from qlayers._weight.engine import EXTRAS, EngineWeight
from qlayers._weight.spec import State, WeightSpec
from qlayers._weight.weight import QuantizedWeight
from shared_kernels.formats import QuantTensors


class ExpertStack(EngineWeight, _kind="stack"):
    """One matrix of each of a rank's experts, with their biases. They are written and read one at a time."""

    def state_dict(self) -> dict[str, Tensor]:
        framework, specs = self._framework, self._specs()
        held = {name: tensor.detach() for name, tensor in self._tensors.items()}
        is_plain = specs == {name: (tuple(t.shape), framework.dtype(t)) for name, t in held.items()}
        if is_plain and not self._map and len(self._written) == self._spec.experts:
            return held
        state = self._blank({name: spec for name, spec in specs.items() if name not in EXTRAS})
        for expert in self._written:
            matrix = self._read(expert)
            for name, stacked in state.items():
                with framework.ops.scope(stacked):
                    framework.ops.write(stacked, matrix[name], expert)
        return state | {name: held[name] for name in self._extras}

    def dequantize(self) -> Tensor:
        framework, spec = self._framework, self._spec
        shape = (spec.k, spec.n) if framework.transposed else (spec.n, spec.k)
        values = framework.empty((spec.experts, *shape), "float32", self._device)
        with framework.ops.scope(values):
            for expert in range(spec.experts):
                framework.ops.write(values, self._dequantize("float32", expert), expert)
        return values

    def _clear(self) -> None:
        """The matrices' memory is not touched until they come."""
        self._written: set[int] = set()
        if self._spec.offset:
            self._set_map(self._column_map(None))
        extras = {name: spec for name, spec in self._specs().items() if name in EXTRAS}
        self._bind(self._engine.stack(self._spec.experts), self._blank(extras))

    def _hold(self, state: State) -> None:
        self._clear()
        self._load(state)

    def _load(self, state: State) -> None:
        for expert in range(self._spec.experts):
            self._copy_in({name: tensor[expert] for name, tensor in state.items()}, expert)
        for name, tensor in self._extras.items():
            self._framework.assign(tensor, state[name])

    def _copy_in(self, state: State, expert: int) -> None:
        copy = partial(self._framework.copy, device=self._device)
        self._overwrite({name: copy(t) for name, t in state.items() if name not in EXTRAS}, expert)

    def _converted(self, spec: WeightSpec, device: Device) -> QuantizedWeight[Tensor]:
        spec = spec._replace(invariant=self._is_invariant)
        if spec.config and device == self._device:
            self._spec = spec
            if spec.has_bias:
                bias = self._framework.copy(self._extras["bias"], dtype=spec.dtype)
                self._extras["bias"] = self._tensors["bias"] = self._framework.parameter(bias)
            return self
        fresh: Any = self._empty_like(spec, device, self._scale_dtype)
        for expert in self._written:
            fresh._copy_in(self._read(expert), expert)
        return fresh

    def _matrix(self, expert: int) -> QuantTensors[Tensor]:
        return self._engine.expert(self._resident, expert)

    def _read(self, expert: int = 0) -> dict[str, Tensor]:
        is_written, specs = expert in self._written, self._spec.state_specs(self._scale_dtype)
        state = super()._read(expert) if is_written else self._blank(specs)
        return state | {name: tensor.detach()[expert] for name, tensor in self._extras.items()}

    def _overwrite(self, state: State, expert: int = 0) -> None:
        super()._overwrite(state, expert)
        self._written.add(expert)

    def _set_input_scale(self, scale: float, expert: int = 0) -> None:
        fill(self._framework, item(self._framework, self._extras["input_scale"], expert), scale)

    def _forget(self, expert: int) -> None:
        self._written.discard(expert)
        for tensor in self._extras.values():
            fill(self._framework, item(self._framework, tensor, expert), nan)
