"""The ways in which a weight is held. `Recipe.build` chooses among them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from qlayers._activations import quantized_input, quantized_rows
from qlayers._columns import ColumnMap, check_groups
from qlayers._config import get_config
from qlayers._engine import check_operands
from qlayers._forms import form_text
from qlayers._framework import Tensor
from qlayers._host import to_array, to_tensor
from qlayers._mapping.product import QuantizedRows
from qlayers._methods import UNQUANTIZED, Method
from qlayers._recipe import G_IDX, Recipe, State
from qlayers._weight import RELOADED, QuantizedWeight
from shared_kernels.formats import Planes, ceil_div

_FLOATS_ONLY = "an unquantized layer takes float activations, not (codes, scales)"


class Quantized(QuantizedWeight):
    _sources: Tensor = None  # a column map's, on the device
    _places: Tensor = None
    _writes = 0

    def __init__(self, recipe: Recipe, state: State) -> None:
        super().__init__(recipe, state)
        freeze = recipe.framework.parameter
        self._engine = recipe.engine(self._device, self._scale_dtype, self._act_order)
        self.method = self._engine.method
        self._resident = self._engine.resident(self._store(state)).map(freeze)
        self._beside = {name: freeze(state[name]) for name in ("input_scale", G_IDX) if name in state}
        self._tensors = recipe.by_name(self._resident) | self._beside
        self._input_scale = self._tensors.get("input_scale")
        held = self._resident._asdict() | self._beside | {"sources": self._sources, "places": self._places}
        held = {name: tensor for name, tensor in held.items() if tensor is not None}
        self._operands = list(held.values())
        self._form = form_text(recipe, self.method.name, self._scale_dtype, list(held))

    def state_dict(self) -> dict[str, Tensor]:
        state = self._recipe.by_name(self._plain()) | self._beside
        return {name: tensor.detach() for name, tensor in state.items()}

    def _store(self, state: State) -> Planes[Tensor]:
        """The planes for the engine."""
        return self._recipe.plane_names().map(state.get)

    def _plain(self) -> Planes[Tensor]:
        return self._engine.plain(self._resident)

    def _stored_columns(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """x with the columns that the engine's matrix has. The operands are checked before any launch."""
        return x

    def _stored_rows(self, x: tuple[Tensor, ...], dtype: str) -> QuantizedRows:
        """The same for `(codes, scales)`."""
        if self._recipe.config is None:
            raise TypeError(_FLOATS_ONLY)
        return quantized_rows(self._engine, x, dtype)

    def _overwrite(self, state: State) -> None:
        framework, recipe = self._framework, self._recipe
        scale_name = recipe.plane_names().present()[1]
        specs = recipe.specs(framework.dtype(state[scale_name]), self._act_order)
        # Only float32 is ever cast to, which loses nothing. A scale that can keep its dtype does.
        state = {
            name: t if framework.dtype(t) == specs[name].dtype else framework.copy(t, dtype="float32")
            for name, t in state.items()
        }
        if "input_scale" in state:
            assert recipe.config
            recipe = recipe._replace(
                config=get_config(recipe.config, input_scale=state["input_scale"].item())
            )
        if specs != self._specs():
            self.__dict__.update(vars(recipe.build(state)))
            return
        self._write(state)
        for name in self._beside.keys() & state.keys():
            framework.assign(self._beside[name], state[name])
        self._recipe, self.config = recipe, recipe.config

    def _write(self, state: State) -> None:
        self._engine.overwrite(self._resident, self._store(state))
        self._writes += 1
        self._framework.mark_changed(self._resident.codes)

    def _for_backward(self) -> Callable[[str], Tensor]:
        """`_dequantize`, for as long as the weight is what the forward pass saw."""
        seen = self._engine, self._writes

        def dequantize(dtype: str) -> Tensor:
            if (self._engine, self._writes) != seen:
                raise RuntimeError(RELOADED)
            return self._dequantize(dtype)

        return dequantize

    def _dequantize(self, dtype: str) -> Tensor:
        plain = self._engine.plain(self._resident)
        return self._engine.dequantize(plain, dtype, transposed=self._framework.transposed)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._framework.needs_gradient(x, bias):
            forward = partial(self._engine.linear, self._resident, input_scale=self._input_scale)
            return self._framework.with_gradient(forward, self._for_backward(), x, bias)
        return self._engine.linear(self._resident, x, bias, self._input_scale)

    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor:
        return quantized_input(self._engine, self._resident, x, bias, dtype)


class Mapped(Quantized):
    """Stored under a column map, which nothing outside it sees."""

    _map: ColumnMap

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._map.sources.nbytes + self._map.places.nbytes

    def _store(self, state: State) -> Planes[Tensor]:
        """The map follows the state, in place."""
        framework, recipe, (format, _, width) = self._framework, self._recipe, self._engine.matrix[:3]
        group = recipe.format(self._scale_dtype).block[1]
        groups = ceil_div(recipe.span, group)
        if self._act_order:
            g_idx = to_array(framework, state[G_IDX])
            check_groups(g_idx, G_IDX, group, groups)
        else:
            g_idx = np.arange(recipe.offset, recipe.span) // group
        columns = ColumnMap.of(g_idx, groups, format.block[1], width)
        plain = super()._store(state).map(partial(to_array, framework))
        stored = columns.stored(format.element, plain).map(self._on_device)

        self._map, sources, places = (
            columns,
            self._on_device(columns.sources),
            self._on_device(columns.places),
        )
        if self._sources is None:
            self._sources, self._places = framework.parameter(sources), framework.parameter(places)
        else:
            framework.assign(self._sources, sources)
            framework.assign(self._places, places)
        return stored

    def _plain(self) -> Planes[Tensor]:
        stored = super()._plain().map(partial(to_array, self._framework))
        return self._map.plain(self._engine.matrix.format.element, stored).map(self._on_device)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return to_tensor(self._framework, array, self._device)

    def _dequantize(self, dtype: str) -> Tensor:
        axis = 0 if self._framework.transposed else 1
        return self._framework.take(super()._dequantize(dtype), self._places, axis)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._framework.needs_gradient(x, bias):
            return self._framework.with_gradient(self._multiply, self._for_backward(), x, bias)
        return self._multiply(x, bias)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._engine.linear(self._resident, self._stored_columns(x, bias), bias, self._input_scale)

    def _stored_columns(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        check_operands(self._framework, self._device, self.out_features, self.in_features, x, bias)
        return self._framework.take(x, self._sources, -1)

    def _stored_rows(self, x: tuple[Tensor, ...], dtype: str) -> QuantizedRows:
        return quantized_rows(self._engine, x, dtype, (self.in_features, self._sources))

    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor:
        return quantized_input(
            self._engine, self._resident, x, bias, dtype, (self.in_features, self._sources)
        )


class Wide(Quantized):
    """Floats that an engine holds as codes of 16 or 32 bits, so that a row mapping can multiply by them."""

    def __init__(self, recipe: Recipe, state: State) -> None:
        super().__init__(recipe, state)
        self._tensors = {"weight": self._resident.codes}  # Its scale is always 1.

    def state_dict(self) -> dict[str, Tensor]:
        return {"weight": self._dequantize(self._recipe.dtype)}

    @contextmanager
    def _editing(self) -> Iterator[Tensor]:
        state = self.state_dict()
        yield state["weight"]
        self._overwrite(state)

    def _store(self, state: State) -> Planes[Tensor]:
        return self._engine.quantize(state["weight"], transposed=self._framework.transposed)

    def _overwrite(self, state: State) -> None:
        self._write(state)

    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor:
        raise TypeError(_FLOATS_ONLY)


class Unquantized(QuantizedWeight):
    method = UNQUANTIZED

    def __init__(self, recipe: Recipe, state: State) -> None:
        super().__init__(recipe, state)
        self._tensors = {name: recipe.framework.parameter(tensor) for name, tensor in state.items()}
        self._operands = list(self._tensors.values())

    def state_dict(self) -> dict[str, Tensor]:
        return {name: tensor.detach() for name, tensor in self._tensors.items()}

    def _overwrite(self, state: State) -> None:
        self._framework.assign(self._tensors["weight"], state["weight"])
        self._framework.mark_changed(self._tensors["weight"])

    def _dequantize(self, dtype: str) -> Tensor:
        return self._framework.copy(self._tensors["weight"], dtype=dtype)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        check_operands(self._framework, self._device, self.out_features, self.in_features, x, bias)
        return self._framework.float_linear(x, self._tensors["weight"], bias)

    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor:
        raise TypeError(_FLOATS_ONLY)


class Absent(Unquantized):
    """On the meta device, where tensors have names and shapes alone. Its layer replaces it to load."""

    method = Method("meta", "the method is chosen once the weight is on a real device")
