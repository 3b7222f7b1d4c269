"""Weights that take the same input, held as the rows of one matrix so that one launch serves them all."""

import weakref
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any

from qlayers._engines.engine import check_operands
from qlayers._framework.protocol import Tensor, filled
from qlayers._weight.engine import EngineWeight
from qlayers._weight.spec import ScaleLayout, State, WeightSpec
from qlayers._weight.weight import QuantizedWeight, Revision, build_weight, scale_dtype_of
from shared_kernels.formats import WHOLE, ceil_div


class JoinedRows(EngineWeight):
    """Some rows of a joined weight, which pass for the weight that they were.

    Alone they cost a product with all the rows. Whatever the joined weight cannot follow, such as a move,
    first gives every part its own memory back.
    """

    _joined: EngineWeight
    _rows: slice

    @property
    def _whole(self) -> EngineWeight:
        return self._joined

    @property
    def _revision(self) -> Revision:  # type: ignore[override]
        return self._joined._revision

    def _read(self, expert: int = 0) -> dict[str, Tensor]:
        framework, state = self._framework, self._joined._read()
        own = {
            name: slice(self._top(name), self._top(name) + s.shape[0]) for name, s in self._specs().items()
        }
        return {name: framework.copy(framework.ops.rows(state[name], rows)) for name, rows in own.items()}

    def _overwrite(self, state: State, expert: int = 0) -> None:
        if self._spec.state_specs(scale_dtype_of(self._framework, state)) != self._specs():
            self._separate()
            self._overwrite(state)
            return
        joined = self._joined._read()
        self._write_into(joined, state)
        self._joined._overwrite(joined)

    def _write_into(self, joined: State, state: State) -> None:
        """A scale that spans all of this part's rows is repeated for each."""
        framework = self._framework
        for name, (shape, dtype) in self._specs().items():
            tensor, top = framework.copy(state[name], dtype=dtype), self._top(name)
            if shape[0] != (count := ceil_div(self.out_features, self._height(name))):
                tensor = framework.take(tensor, filled(framework, (count,), 0, "int32", self._device), 0)
            with framework.ops.scope(tensor):
                framework.ops.write(joined[name], tensor, slice(top, top + count))

    def _height(self, name: str) -> int:
        """The rows of the joined weight that one row of this tensor serves."""
        names, block = self._spec.tensor_names(), self._joined._spec.format(self._scale_dtype).block
        return block[0] if name in (names.scales, names.zeros) else 1

    def _top(self, name: str) -> int:
        return self._rows.start // self._height(name)

    def _become(self, other: QuantizedWeight[Tensor]) -> None:
        self._separate()
        self._become(other)

    def _separate(self) -> None:
        for part in list(vars(self._joined).get("_parts", [self])):
            if isinstance(part, JoinedRows):
                _turn_into(part, build_weight(part._spec, part._read()))

    def _dequantize(self, dtype: str, expert: int = 0) -> Tensor:
        values = self._joined._dequantize(dtype)
        return self._framework.copy(
            values[:, self._rows] if self._framework.transposed else values[self._rows]
        )

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._framework.needs_gradient(x, bias):
            return super()._linear(x, bias)
        return self._multiply(x, bias)

    def _fused_linear(self, *operands: Any) -> None:
        """Only the whole has a kernel."""

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        check_operands(self._framework, self._device, self.out_features, self.in_features, x, bias)
        return self._framework.copy(self._joined._multiply(x, self._padded(bias))[..., self._rows])

    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor:
        y = self._joined._quantized_linear(x, self._padded(bias), dtype)
        return self._framework.copy(y[..., self._rows])

    def _padded(self, bias: Tensor | None) -> Tensor | None:
        if bias is None:
            return None
        framework = self._framework
        padded = filled(framework, (self._joined.out_features,), 0, framework.dtype(bias), self._device)
        with framework.ops.scope(padded):
            framework.ops.write(padded, bias.detach(), self._rows)
        return padded


def rows_of(joined: EngineWeight, spec: WeightSpec, rows: slice) -> JoinedRows:
    """It multiplies and dequantizes. `join` gives it the rest."""
    part = object.__new__(JoinedRows)
    QuantizedWeight.__init__(
        part, spec._replace(invariant=joined._is_invariant), joined._device, joined._scale_dtype
    )
    part._joined, part._rows, part._engine, part.method = joined, rows, joined._engine, joined.method
    return part


def join_obstacle(weight: QuantizedWeight[Tensor]) -> str | None:
    if type(weight) is not EngineWeight or weight.config is None:
        return "its weight is joined already" if isinstance(weight, JoinedRows) else "it is not quantized"
    if weight._map:
        return "its columns are reordered"
    if weight.config.input_scale is not None:
        return "it has a static input scale, which a reload could make differ"
    if weight.out_features % max(weight._spec.format(weight._scale_dtype).block[0], 1):
        return "its outputs end inside a block of scales"
    return None


def join_key(weight: QuantizedWeight[Tensor]) -> Hashable:
    """Equal for weights that can be joined."""
    spec = weight._spec
    return (
        spec.config,
        spec.format(weight._scale_dtype),
        spec.k,
        spec.forced,
        spec.invariant,
        weight._device,
        weight.method.name,
    )


def join(weights: Sequence[QuantizedWeight[Tensor]], gated: bool) -> None:
    """In place, and with their exact values. With `gated`, they are a gate's and an up's."""
    first, edges = weights[0], list(accumulate((weight.out_features for weight in weights), initial=0))
    framework, format = first._framework, first._spec.format(first._scale_dtype)
    block = 1 if format.block[0] == WHOLE else format.block[0], format.block[1]
    layout = ScaleLayout(block, format.outer_scale, 0, first.in_features)
    spec = first._spec._replace(n=edges[-1], scale_layout=layout, gated=gated)
    joined = EngineWeight(spec, first._device, first._scale_dtype)
    parts = [rows_of(joined, weight._spec, slice(*edges[i : i + 2])) for i, weight in enumerate(weights)]
    state = {name: framework.empty(*tensor, first._device) for name, tensor in joined._specs().items()}
    for part, weight in zip(parts, weights, strict=True):
        part._write_into(state, weight._read())
    joined._hold(state)
    vars(joined)["_parts"] = weakref.WeakSet(weights)  # A cycle would keep a dropped model's memory.
    for part, weight in zip(parts, weights, strict=True):
        part._tensors = {name: _share(part, tensor) for name, tensor in joined._tensors.items()}
        part._operands, part._form = joined._operands, f"{part._rows.start}:{part._rows.stop}:{joined._form}"
        _turn_into(weight, part)


def _share(part: JoinedRows, tensor: Tensor) -> Tensor:
    """The part's rows of a plain tensor, or as much of a prepack: so sizes add up over the parts."""
    length, n, framework = tensor.shape[0], part._joined.out_features, part._framework
    start, stop = length * part._rows.start // n, length * part._rows.stop // n
    return framework.parameter(framework.ops.rows(tensor.detach(), slice(start, max(stop, start + 1))))


def _turn_into(weight: Any, other: QuantizedWeight[Tensor]) -> None:
    """It stays the object that layers and their parameters refer to."""
    kept = {name: value for name, value in vars(weight).items() if name in ("_parameter", "_witness")}
    weight.__class__, weight.__dict__ = type(other), vars(other) | kept
