"""The memory behind one matrix of every local expert."""

from functools import partial
from math import nan

import numpy as np

from qlayers._columns import ColumnMap
from qlayers._config import activation_format
from qlayers._engine import Engine
from qlayers._forms import form_text
from qlayers._framework import Device, Tensor, filled
from qlayers._host import to_array, to_tensor
from qlayers._methods import make_engine
from qlayers._recipe import Recipe, State
from shared_kernels.backend import Matrix
from shared_kernels.formats import Planes, TensorSpec, ceil_div, unquantized_format


class Stack:
    """An expert goes in and comes out as a linear layer's state. On the meta device there is no engine."""

    def __init__(self, recipe: Recipe, count: int, gated: bool, device: Device, scale_dtype: str) -> None:
        self.recipe, self.count, self.device, self.scale_dtype = recipe, count, device, scale_dtype
        self.specs = {name: spec for name, spec in recipe.specs(scale_dtype).items() if name != "input_scale"}
        self.columns: Tensor | None = None  # the input that each stored column takes, if they differ
        self._map: ColumnMap | None = None
        framework = recipe.framework
        if device.platform == "meta":
            held = {name: framework.parameter(self._blank(name, spec)) for name, spec in self.specs.items()}
        else:
            self.engine = engine_for(recipe, gated, device, scale_dtype)
            self.resident = self.engine.stack(count).map(framework.parameter)
            held = recipe.by_name(self.resident)
            planes = [name for name, plane in self.resident._asdict().items() if plane is not None]
            self.form = form_text(recipe, self.engine.method.name, scale_dtype, planes)
            if recipe.offset:
                self._map_columns()
        # A prepack holds the scales too. Empty parameters then stand for them, and carry their loaders.
        self.parameters = {
            name: held[name] if name in held else framework.parameter(framework.empty((0,), dtype, device))
            for name, (_, dtype) in self.specs.items()
        }

    def write(self, index: int, state: State) -> None:
        """In place, from checked tensors on this device."""
        engine, framework = self.engine, self.recipe.framework
        if self.recipe.config is None:
            plain = engine.quantize(state["weight"], transposed=framework.transposed)
        else:
            plain = self.recipe.plane_names().map(state.get)
        if self._map:
            plain = self._on_device(self._map.stored(engine.matrix.format.element, self._on_host(plain)))
        engine.overwrite(engine.expert(self.resident, index), plain)

    def read(self, index: int) -> dict[str, Tensor]:
        """It may share memory with the stack."""
        if self.recipe.config is None:
            return {"weight": self._dequantize(index, self.recipe.dtype)}
        plain = self._plain(index)
        if self._map:
            plain = self._on_device(self._map.plain(self.engine.matrix.format.element, self._on_host(plain)))
        return self.recipe.by_name(plain)

    def dequantized(self) -> Tensor:
        """All experts in float32."""
        framework, (n, k) = self.recipe.framework, self.recipe[2:4]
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
            (tuple(held[name].shape[1:]), self.recipe.framework.dtype(held[name])) == spec
            for name, spec in self.specs.items()
        )
        if is_plain and not self._map and len(loaded) == self.count:
            return held
        ops = self.recipe.framework.ops
        state = {name: self._blank(name, spec) for name, spec in self.specs.items()}
        for index in loaded:
            for name, tensor in self.read(index).items():
                with ops.scope(tensor):
                    ops.write(state[name][index], tensor)
        return state

    def _dequantize(self, index: int, dtype: str) -> Tensor:
        """In the framework's orientation."""
        framework = self.recipe.framework
        values = self.engine.dequantize(self._plain(index), dtype, transposed=framework.transposed)
        if self._map is None:
            return values
        places = to_tensor(framework, self._map.places, self.device)
        return framework.take(values, places, 0 if framework.transposed else 1)

    def _plain(self, index: int) -> Planes[Tensor]:
        return self.engine.plain(self.engine.expert(self.resident, index))

    def _blank(self, name: str, spec: TensorSpec) -> Tensor:
        value = nan if "scale" in name or self.recipe.config is None else 0
        return filled(self.recipe.framework, (self.count, *spec.shape), value, spec.dtype, self.device)

    def _map_columns(self) -> None:
        """For a shard that begins inside a group."""
        recipe, (format, _, width) = self.recipe, self.engine.matrix[:3]
        group = format.block[1]
        groups = np.arange(recipe.offset, recipe.span) // group
        self._map = ColumnMap.of(groups, ceil_div(recipe.span, group), group, width)
        self.columns = to_tensor(recipe.framework, self._map.sources, self.device)

    def _on_host(self, planes: Planes[Tensor]) -> Planes[np.ndarray]:
        return planes.map(partial(to_array, self.recipe.framework))

    def _on_device(self, planes: Planes[np.ndarray]) -> Planes[Tensor]:
        return planes.map(partial(to_tensor, self.recipe.framework, device=self.device))


def engine_for(recipe: Recipe, gated: bool, device: Device, scale_dtype: str) -> Engine:
    """Raises if no method serves such experts."""
    if config := recipe.config:
        # A shard that begins inside a group is stored as wide as its groups reach.
        matrix = Matrix(recipe.format(scale_dtype), recipe.n, recipe.span, activation_format(config), gated)
    else:
        matrix = Matrix(unquantized_format(recipe.dtype), recipe.n, recipe.k, None, gated)
    return make_engine(recipe.framework, device, matrix, config, recipe.forced, "moe")
