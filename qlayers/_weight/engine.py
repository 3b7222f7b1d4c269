"""A weight that an engine holds and multiplies by."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from qlayers._config.config import get_config
from qlayers._engines.engine import ExpertWeights, Norm, QuantizedRows, check_operands
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import (
    Device,
    Tensor,
    fill,
)
from qlayers._ops.activations import quantized_input, quantized_rows
from qlayers._ops.epilogues import with_gradient_of
from qlayers._packing.columns import ColumnMap, check_groups
from qlayers._weight.spec import G_IDX, State, WeightSpec
from qlayers._weight.weight import (
    FLOATS_ONLY,
    QuantizedWeight,
    Revision,
    as_dtype,
    blank_weight,
    scale_dtype_of,
)
from shared_kernels.epilogue import Gate
from shared_kernels.formats import QuantTensors, ceil_div

RELOADED = (
    "a quantized weight needed for gradient computation has been modified by an inplace operation: "
    "it was reloaded or moved after the forward pass"
)
EXTRAS = "input_scale", G_IDX, "bias"  # the tensors of a state that no engine holds


class EngineWeight(QuantizedWeight[Tensor], _kind="engine"):
    """Held in an engine's resident layout. So are MoT's and MoE's floats, as codes of 16 or 32 bits.

    With act-order, or in a shard that begins inside a group, the columns are stored under a
    `ColumnMap`, which nothing outside the weight sees.
    """

    _map: ColumnMap | None = None
    _sources: Tensor = None  # the map's arrays, on the device
    _places: Tensor = None

    def __init__(self, spec: WeightSpec, device: Device, scale_dtype: str, act_order: bool = False) -> None:
        super().__init__(spec, device, scale_dtype, act_order)
        self._engine = spec.engine(device, scale_dtype, act_order)
        # It keeps its promise through moves and joins, whatever becomes of the variable.
        self._spec, self.method = spec._replace(invariant=self._engine.matrix.invariant), self._engine.method
        self._residual_tokens = self._engine.fused_tokens(spec.dtype).residual

    @property
    def nbytes(self) -> int:
        return super().nbytes + (self._map.sources.nbytes + self._map.places.nbytes if self._map else 0)

    def _hold(self, state: State) -> None:
        self._bind(self._engine.resident(self._stored(state)), state)

    def _bind(self, resident: QuantTensors[Tensor], state: State) -> None:
        spec, freeze = self._spec, self._framework.parameter
        self._resident, self._revision = resident.map(freeze), Revision()
        self._extras = {name: freeze(state[name]) for name in EXTRAS if name in state}
        self._input_scale = self._extras.get("input_scale")
        own = spec.by_name(self._resident) if spec.config else {"weight": self._resident.codes}
        self._tensors = own | self._extras
        held = self._resident._asdict() | self._extras | {"sources": self._sources, "places": self._places}
        held = {name: tensor for name, tensor in held.items() if tensor is not None and name != "bias"}
        self._operands = list(held.values())
        self._form = spec.traced_text(self._engine, self._scale_dtype, list(held))

    def _matrix(self, expert: int) -> QuantTensors[Tensor]:
        return self._resident

    def _stored(self, state: State) -> QuantTensors[Tensor]:
        """The plain tensors of the engine's matrix. The column map follows the state, in place."""
        if self.config is None:
            return self._engine.quantize(state["weight"], transposed=self._framework.transposed)
        plain = self._spec.tensor_names().map(state.get)
        if self._act_order or self._spec.offset:
            columns = self._column_map(state.get(G_IDX))
            plain = self._through_host(columns.stored, plain)
            self._set_map(columns)
        return plain

    def _column_map(self, g_idx: Tensor | None) -> ColumnMap:
        spec, (format, _, width) = self._spec, self._engine.matrix[:3]
        group = spec.format(self._scale_dtype).block[1]
        groups = ceil_div(spec.span, group)
        if g_idx is None:
            g_idx = np.arange(spec.offset, spec.span) // group
        else:
            check_groups(g_idx := to_array(self._framework, g_idx), G_IDX, group, groups)
        return ColumnMap.of(g_idx, groups, format.block[1], width)

    def _set_map(self, columns: ColumnMap) -> None:
        framework, self._map = self._framework, columns
        sources, places = (to_tensor(framework, array, self._device) for array in columns[:2])
        if self._sources is None:
            self._sources, self._places = framework.parameter(sources), framework.parameter(places)
        else:
            framework.assign(self._sources, sources)
            framework.assign(self._places, places)

    def _through_host(self, permute: Callable[..., Any], plain: QuantTensors[Tensor]) -> QuantTensors[Tensor]:
        arrays = permute(self._engine.matrix.format.element, plain.map(partial(to_array, self._framework)))
        return arrays.map(partial(to_tensor, self._framework, device=self._device))

    def _read(self, expert: int = 0) -> dict[str, Tensor]:
        if self.config is None:
            return {"weight": self._dequantize(self._spec.dtype, expert)}
        plain = self._engine.plain(self._matrix(expert))
        plain = self._through_host(self._map.plain, plain) if self._map else plain
        return {name: tensor.detach() for name, tensor in (self._spec.by_name(plain) | self._extras).items()}

    def _overwrite(self, state: State, expert: int = 0) -> None:
        framework, spec = self._framework, self._spec
        # Affine scales keep the dtype that they come in. Others are widened to float32, which is exact.
        scale_dtype = scale_dtype_of(framework, state)
        specs = spec.state_specs(scale_dtype, self._act_order)
        if specs != spec.state_specs(self._scale_dtype, self._act_order):
            fresh = self._empty_like(spec, self._device, scale_dtype)
            fresh._overwrite(state, expert)
            self._become(fresh)
            return
        state = {name: as_dtype(framework, tensor, specs[name].dtype) for name, tensor in state.items()}
        self._engine.overwrite(self._matrix(expert), self._stored(state))
        self._revision = Revision()
        framework.mark_changed(self._resident.codes)
        if G_IDX in state:
            framework.assign(self._extras[G_IDX], state[G_IDX])
        if "input_scale" in state:
            self._set_input_scale(state["input_scale"].item(), expert)

    def _set_input_scale(self, scale: float, expert: int = 0) -> None:
        self.config = get_config(self.config, input_scale=scale)  # type: ignore[arg-type]
        self._spec, self._revision = self._spec._replace(config=self.config), Revision()
        fill(self._framework, self._tensors["input_scale"], scale)

    def _empty_like(self, spec: WeightSpec, device: Device, scale_dtype: str) -> QuantizedWeight[Tensor]:
        """A blank weight with this one's input scales and biases."""
        fresh = blank_weight(spec, device, scale_dtype, self._act_order)
        for name, tensor in self._extras.items():
            self._framework.assign(fresh._tensors[name], tensor)
        return fresh

    @contextmanager
    def _editing(self, expert: int = 0) -> Iterator[Tensor]:
        floats = self._read(expert)["weight"]
        yield floats
        self._overwrite({"weight": floats}, expert)

    def _dequantize(self, dtype: str, expert: int = 0) -> Tensor:
        engine, transposed = self._engine, self._framework.transposed
        values = engine.dequantize(engine.plain(self._matrix(expert)), dtype, transposed=transposed)
        return values if self._places is None else self._framework.take(values, self._places, 1 - transposed)

    def _for_backward(self) -> Callable[..., Tensor]:
        """`_dequantize`, for as long as the weight is what the forward pass saw."""
        seen = self._revision

        def dequantize(dtype: str, expert: int = 0) -> Tensor:
            if self._revision is not seen:
                raise RuntimeError(RELOADED)
            return self._dequantize(dtype, expert)

        return dequantize

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._framework.needs_gradient(x, bias):
            return self._framework.with_gradient(self._multiply, self._for_backward(), x, bias)
        if self._sources is None:  # the common case, which is spared two calls
            return self._engine.linear(self._resident, x, bias, self._input_scale)
        return self._multiply(x, bias)

    def _gated_linear(self, x: Tensor, bias: Tensor | None, gate: Gate) -> Tensor:
        if not (engine := self._engine.gating(gate)):
            return super()._gated_linear(x, bias, gate)
        if not self._framework.needs_gradient(x, bias):
            return engine.linear(self._resident, self._stored_columns(x, bias), bias, self._input_scale)
        y = super()._gated_linear(x, bias, gate)
        if not self._is_invariant:
            return y
        # Training must see the bits that a rollout had from the epilogue.
        values = self._gated_linear(x.detach(), None if bias is None else bias.detach(), gate)
        return with_gradient_of(self._framework, values, y)

    def _fused_linear(
        self, x: Tensor, bias: Tensor | None, norm: Norm | None, gate: Gate | None, residual: Tensor | None
    ) -> Tensor | None:
        engine, needs_gradient = (
            self._engine if gate is None else self._engine.gating(gate),
            self._framework.needs_gradient,
        )
        if not engine or needs_gradient(x, bias) or needs_gradient(norm.gain if norm else residual, None):
            return None
        if norm and self._sources is not None:  # The gain is in x's own order.
            return None
        linear = engine.fused(self._resident, x, norm, residual)
        return linear(self._stored_columns(x, bias), bias, self._input_scale) if linear else None

    def _norm_tokens(self, dtype: str) -> int:
        return 0 if self._map else self._engine.fused_tokens(dtype).norm

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._engine.linear(self._resident, self._stored_columns(x, bias), bias, self._input_scale)

    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor:
        return quantized_input(self._engine, self._resident, x, bias, dtype, self._code_columns())

    def _with_bias(self, bias: Tensor | None) -> ExpertWeights:
        """As a product that maps rows to experts takes it."""
        scale = self._input_scale
        if scale is not None and self._spec.experts:
            scale = self._framework.reshape(scale, (self._spec.experts,))
        return ExpertWeights(self._engine, self._resident, bias, scale)

    def _stored_columns(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """x with the columns that the engine's matrix has. The operands are checked before any launch."""
        if self._sources is None:
            return x
        check_operands(self._framework, self._device, self.out_features, self.in_features, x, bias)
        return self._framework.take(x, self._sources, -1)

    def _stored_rows(self, x: tuple[Tensor, ...], dtype: str) -> QuantizedRows:
        """The same for `(codes, scales)`."""
        return quantized_rows(self._engine, x, dtype, self._code_columns())

    def _code_columns(self) -> tuple[int, Tensor] | None:
        """The column map for activations that come quantized, which only a quantized weight takes."""
        if self.config is None:
            raise TypeError(FLOATS_ONLY)
        return None if self._sources is None else (self.in_features, self._sources)
