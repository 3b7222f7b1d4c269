"""The memory behind one matrix of every local expert."""

from functools import partial
from math import nan

import numpy as np

from qlayers._config.config import activation_format
from qlayers._engines.engine import Engine
from qlayers._engines.selection import make_engine
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device, Tensor, filled
from qlayers._packing.columns import ColumnMap
from qlayers._weight.spec import State, WeightSpec
from qlayers._weight.traced import traced_text
from shared_kernels.backend import Matrix
from shared_kernels.formats import QuantTensors, TensorSpec, ceil_div, unquantized_format


class Stack:
    """An expert goes in and comes out as a linear layer's state. On the meta device there is no engine."""

    def __init__(
        self, weight_spec: WeightSpec, count: int, gated: bool, device: Device, scale_dtype: str
    ) -> None:
        self.spec, self.count, self.device, self.scale_dtype = weight_spec, count, device, scale_dtype
        self.specs = {
            name: spec for name, spec in weight_spec.state_specs(scale_dtype).items() if name != "input_scale"
        }
        self.columns: Tensor | None = None  # the input that each stored column takes, if they differ
        self._map: ColumnMap | None = None
        framework = weight_spec.framework
        if device.platform == "meta":
            held = {name: framework.parameter(self._blank(name, spec)) for name, spec in self.specs.items()}
        else:
            self.engine = engine_for(weight_spec, gated, device, scale_dtype)
            self.resident = self.engine.stack(count).map(framework.parameter)
            held = weight_spec.by_name(self.resident)
            tensors = [name for name, tensor in self.resident._asdict().items() if tensor is not None]
            self.form = traced_text(weight_spec, self.engine.method.name, scale_dtype, tensors)
            if weight_spec.offset:
                self._map_columns()
        # A prepack holds the scales too. Empty parameters then stand for them, and carry their loaders.
        self.parameters = {
            name: held[name] if name in held else framework.parameter(framework.empty((0,), dtype, device))
            for name, (_, dtype) in self.specs.items()
        }

    def write(self, index: int, state: State) -> None:
        """In place, from checked tensors on this device."""
        engine, framework = self.engine, self.spec.framework
        if self.spec.config is None:
            plain = engine.quantize(state["weight"], transposed=framework.transposed)
        else:
            plain = self.spec.tensor_names().map(state.get)
        if self._map:
            plain = self._on_device(self._map.stored(engine.matrix.format.element, self._on_host(plain)))
        engine.overwrite(engine.expert(self.resident, index), plain)

    def read(self, index: int) -> dict[str, Tensor]:
        """It may share memory with the stack."""
        if self.spec.config is None:
            return {"weight": self._dequantize(index, self.spec.dtype)}
        plain = self._plain(index)
        if self._map:
            plain = self._on_device(self._map.plain(self.engine.matrix.format.element, self._on_host(plain)))
        return self.spec.by_name(plain)

    def dequantized(self) -> Tensor:
        """All experts in float32."""
        framework, (n, k) = self.spec.framework, self.spec[2:4]
        values = framework.empty(
            (self.count, *((k, n) if framework.transposed else (n, k))), "float32", self.device
        )
        with framework.ops.scope(values):
            for index in range(self.count):
                framework.ops.write(values[index], self._dequantize(index, "float32"))
        return values

    def state(self, loaded: list[int]) -> dict[str, Tensor]:
        """All experts, on a leading axis. Those that are not `loaded` stand for NaN."""
        held = {name: tensor.detach() for name, tensor in self.parameters.items()}
        is_plain = all(
            (tuple(held[name].shape[1:]), self.spec.framework.dtype(held[name])) == spec
            for name, spec in self.specs.items()
        )
        if is_plain and not self._map and len(loaded) == self.count:
            return held
        ops = self.spec.framework.ops
        state = {name: self._blank(name, spec) for name, spec in self.specs.items()}
        for index in loaded:
            for name, tensor in self.read(index).items():
                with ops.scope(tensor):
                    ops.write(state[name][index], tensor)
        return state

    def _dequantize(self, index: int, dtype: str) -> Tensor:
        """In the framework's orientation."""
        framework = self.spec.framework
        values = self.engine.dequantize(self._plain(index), dtype, transposed=framework.transposed)
        if self._map is None:
            return values
        places = to_tensor(framework, self._map.places, self.device)
        return framework.take(values, places, 0 if framework.transposed else 1)

    def _plain(self, index: int) -> QuantTensors[Tensor]:
        return self.engine.plain(self.engine.expert(self.resident, index))

    def _blank(self, name: str, spec: TensorSpec) -> Tensor:
        value = nan if "scale" in name or self.spec.config is None else 0
        return filled(self.spec.framework, (self.count, *spec.shape), value, spec.dtype, self.device)

    def _map_columns(self) -> None:
        """For a shard that begins inside a group."""
        spec, (format, _, width) = self.spec, self.engine.matrix[:3]
        group = format.block[1]
        groups = np.arange(spec.offset, spec.span) // group
        self._map = ColumnMap.of(groups, ceil_div(spec.span, group), group, width)
        self.columns = to_tensor(spec.framework, self._map.sources, self.device)

    def _on_host(self, tensors: QuantTensors[Tensor]) -> QuantTensors[np.ndarray]:
        return tensors.map(partial(to_array, self.spec.framework))

    def _on_device(self, tensors: QuantTensors[np.ndarray]) -> QuantTensors[Tensor]:
        return tensors.map(partial(to_tensor, self.spec.framework, device=self.device))


def engine_for(spec: WeightSpec, gated: bool, device: Device, scale_dtype: str) -> Engine:
    """Raises if no method serves such experts."""
    if config := spec.config:
        # A shard that begins inside a group is stored as wide as its groups reach.
        matrix = Matrix(spec.format(scale_dtype), spec.n, spec.span, activation_format(config), gated)
    else:
        matrix = Matrix(unquantized_format(spec.dtype), spec.n, spec.k, None, gated)
    return make_engine(spec.framework, device, matrix, config, spec.forced, "moe")
