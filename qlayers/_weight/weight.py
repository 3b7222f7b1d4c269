"""`QuantizedWeight`, and the ways in which it is held: by an engine, as a stack of experts, or as floats."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from math import nan, prod
from typing import Any, Generic

import numpy as np

from qlayers._config.config import get_config
from qlayers._engines.engine import ExpertWeights, Method, Norm, QuantizedRows, check_operands
from qlayers._engines.selection import INVARIANT_VARIABLE, UNQUANTIZED, wants_invariance
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import (
    Device,
    Framework,
    Tensor,
    TensorT,
    check_shape,
    check_tensor,
    fill,
    filled,
    item,
)
from qlayers._ops.activations import quantized_input, quantized_rows
from qlayers._ops.epilogues import add_residual, apply_gate, apply_norm, with_gradient_of
from qlayers._packing.columns import ColumnMap, check_groups
from qlayers._packing.fields import check_scales
from qlayers._weight.spec import G_IDX, State, WeightSpec, check_act_order
from qlayers._weight.stamp import stamp_text
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.epilogue import Gate
from shared_kernels.formats import FLOAT_DTYPES, QuantTensors, TensorSpec, ceil_div

PICKLE_VERSION = 2
RELOADED = (
    "a quantized weight needed for gradient computation has been modified by an inplace operation: "
    "it was reloaded or moved after the forward pass"
)
FLOATS_ONLY = "an unquantized layer takes float activations, not (codes, scales)"
_EXTRAS = "input_scale", G_IDX, "bias"  # the tensors of a state that no engine holds


class QuantizedWeight(ABC, Generic[TensorT]):
    """A matrix of N outputs by K inputs, held as codes and scales on one device.

    Each value is `(decode(code) - zero_point) * scale * outer_scale`, with the terms that its scheme
    has. `quantize` and `import_weight` make one, and `linear` and `Linear` multiply by it.

    Attributes:
        config: Its `QuantConfig`, or None if it is not quantized.
        method: The `Method` that multiplies by it on this device.
        out_features: N.
        in_features: K.

    Example:
        >>> weight = ql.quantize(randn(256, 256), "wint4")
        >>> weight.config.group_size, weight.nbytes
        (128, 34816)
        >>> sorted(weight.state_dict())
        ['weight', 'weight_scale']
    """

    method: Method
    _tensors: dict[str, Tensor]  # what stays in memory, as frozen parameters
    _operands: list[Tensor]  # all that a product reads
    _form: str | None = None  # how a graph reads the operands, if an engine holds the weight
    _residual_tokens = 0  # up to which a graph leaves a residual to the product

    def __init__(self, spec: WeightSpec, device: Device, scale_dtype: str, act_order: bool = False) -> None:
        """It has no tensors until `_hold` or `_clear`. Only affine schemes heed `scale_dtype`."""
        self._spec, self._framework, self._device = spec, spec.framework, device
        self._scale_dtype, self._act_order = scale_dtype, act_order
        self.config, self.out_features, self.in_features = spec.config, spec.n, spec.k

    @property
    def nbytes(self) -> int:
        """The bytes of memory that it holds."""
        return sum(prod(t.shape) * ITEM_BYTES[self._framework.dtype(t)] for t in self._tensors.values())

    def state_dict(self) -> dict[str, TensorT]:
        """Codes, scales and zero points in the plain layout, under a layer's names for them."""
        return self._read()

    def dequantize(self) -> TensorT:
        """The values that the codes stand for, in float32: `[N, K]` in torch and `[K, N]` in Paddle."""
        return self._dequantize("float32")

    def to(self, device: Any) -> "QuantizedWeight[TensorT]":
        """A copy with the same values on another device, where its method is chosen again.

        Args:
            device: Anything that the framework takes as a device.
        """
        state = {name: self._framework.copy(t, device) for name, t in self.state_dict().items()}
        moved = self._framework.device(state["weight"]).platform != self._device.platform
        return build_weight(self._spec._replace(forced=None) if moved else self._spec, state)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self._summary()})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Paddle cannot pickle FP8, so it travels as bytes.
        framework, state, fields = self._framework, self.state_dict(), self._spec.to_plain()
        fp8 = {name: dtype for name, t in state.items() if (dtype := framework.dtype(t)).startswith("float8")}
        state |= {name: framework.reinterpret(state[name], "uint8") for name in fp8}
        return _unpickle, (PICKLE_VERSION, framework, *fields[:5], state, fp8, *fields[5:])

    def _summary(self) -> str:
        settings = self.config.to_dict() if self.config else {}
        details = {"in_features": self.in_features, "out_features": self.out_features, **settings}
        described = (f"{key}={value}" for key, value in details.items() if value is not None)
        return ", ".join([*described, f"method={self.method.name}"])

    def _specs(self) -> dict[str, TensorSpec]:
        """The tensors of the state dict. A stack has its experts on a leading axis."""
        spec, leading = self._spec, (self._spec.experts,) * bool(self._spec.experts)
        specs = spec.state_specs(self._scale_dtype, self._act_order)
        if spec.has_bias:
            specs["bias"] = TensorSpec((spec.n,), spec.dtype)
        return {name: TensorSpec((*leading, *shape), dtype) for name, (shape, dtype) in specs.items()}

    def _stamp(self) -> str | None:
        spec, names = self._spec, self._specs().keys() - {"bias"}
        return stamp_text(spec.format(self._scale_dtype), names, spec.offset) if self.config else None

    def _blank(self, specs: Mapping[str, TensorSpec]) -> dict[str, Tensor]:
        """Tensors that stand for NaN, so that they cannot pass for loaded ones."""
        state, framework = {}, self._framework
        for name, (shape, dtype) in specs.items():
            is_float = "scale" in name or dtype in FLOAT_DTYPES
            state[name] = filled(framework, shape, nan if is_float else 0, dtype, self._device)
        if self.config and self._act_order:
            groups = np.arange(self.in_features, dtype=np.int32) // self.config.group_size
            state[G_IDX] = to_tensor(framework, groups, self._device)
        return state

    def _clear(self) -> None:
        """Takes new memory to load into."""
        self._hold(self._blank(self._specs()))

    def _move(self, device: Device) -> None:
        """In place, so that layers which share this weight go on sharing it."""
        if device != self._device:
            self._become(self.to(device))

    def _become(self, other: "QuantizedWeight[TensorT]") -> None:
        vars(self).update(vars(other))

    def _converted(self, spec: WeightSpec, device: Device) -> "QuantizedWeight[TensorT]":
        """The weight of a layer that is moved, or cast to the spec's dtype. Codes and scales keep theirs."""
        if spec.config:
            self._move(device)
            return self
        return build_weight(
            spec, {"weight": self._framework.copy(self._read()["weight"], device, spec.dtype)}
        )

    def _check_names(self, state: State, prefix: str) -> None:
        if state.keys() != self._specs().keys():
            needs, given = ([prefix + name for name in names] for names in (self._specs(), state))
            is_float = list(state) == ["weight"] and self._framework.dtype(state["weight"]) in FLOAT_DTYPES
            advice = "; to load floats, name the layer in `skip` when you quantize the model" * is_float
            raise ValueError(f"this layer's weight loads from {needs} together, got {given}{advice}")

    def _check(self, state: State, prefix: str) -> None:
        self._check_names(state, prefix)
        for name, (shape, dtype) in self._specs().items():
            tensor, label = state[name], prefix + name
            check_tensor(self._framework, tensor, label, FLOAT_DTYPES if dtype in FLOAT_DTYPES else [dtype])
            check_shape(tensor, label, shape)
            if name == "input_scale":
                for scale in to_array(self._framework, tensor).flat:
                    get_config(self.config, input_scale=scale)  # type: ignore[arg-type]
            elif "scale" in name:
                check_scales(to_array(self._framework, tensor), label)

    def _load(self, state: State) -> None:
        """Takes, in place, the values of a state dict that has passed `_check`."""
        self._overwrite({name: self._framework.copy(tensor, self._device) for name, tensor in state.items()})

    def _set_input_scale(self, scale: float, expert: int = 0) -> None:
        assert self.config
        self.config = get_config(self.config, input_scale=scale)
        self._spec = self._spec._replace(config=self.config)
        fill(self._framework, self._tensors["input_scale"], scale)

    @contextmanager
    def _editing(self, expert: int = 0) -> Iterator[Tensor]:
        """An unquantized matrix as floats in the framework's orientation, to write into."""
        yield self._tensors["weight"].detach()

    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor:
        raise TypeError(FLOATS_ONLY)

    def _gated_linear(self, x: Tensor, bias: Tensor | None, gate: Gate) -> Tensor:
        return apply_gate(self._framework, self._linear(x, bias), gate)

    def _normed_linear(self, x: Tensor, bias: Tensor | None, norm: Norm, gate: Gate | None) -> Tensor:
        if (y := self._fused_linear(x, bias, norm, gate, None)) is not None:
            return y
        if gate is not None and (y := self._fused_linear(x, bias, norm, None, None)) is not None:
            return apply_gate(self._framework, y, gate)
        x = apply_norm(self._framework, x, norm)
        return self._linear(x, bias) if gate is None else self._gated_linear(x, bias, gate)

    def _residual_linear(self, x: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
        y = self._fused_linear(x, bias, None, None, residual)
        return add_residual(self._framework, self._linear(x, bias), residual) if y is None else y

    def _fused_linear(
        self, x: Tensor, bias: Tensor | None, norm: Norm | None, gate: Gate | None, residual: Tensor | None
    ) -> Tensor | None:
        """None unless one kernel does it all."""
        return None

    def _norm_tokens(self, dtype: str) -> int:
        """Up to how many tokens a norm is worth leaving to the product."""
        return 0

    @property
    def _whole(self) -> "QuantizedWeight[TensorT]":
        """The weight whose rows these are, if they were joined with others."""
        return self

    @abstractmethod
    def _hold(self, state: State) -> None:
        """Takes a state on its own device, whose memory it may keep."""

    @abstractmethod
    def _read(self, expert: int = 0) -> dict[str, Tensor]:
        """The state of one matrix, which may share memory with the weight."""

    @abstractmethod
    def _overwrite(self, state: State, expert: int = 0) -> None:
        """Takes checked tensors of one matrix, on its own device. With no `input_scale` it keeps its own."""

    @abstractmethod
    def _dequantize(self, dtype: str, expert: int = 0) -> Tensor: ...

    @abstractmethod
    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor: ...


class EngineWeight(QuantizedWeight[Tensor]):
    """Held in an engine's resident layout. So are MoT's and MoE's floats, as codes of 16 or 32 bits.

    With act-order, or in a shard that begins inside a group, the columns are stored under a
    `ColumnMap`, which nothing outside the weight sees.
    """

    _map: ColumnMap | None = None
    _sources: Tensor = None  # the map's arrays, on the device
    _places: Tensor = None
    _writes = 0

    def __init__(self, spec: WeightSpec, device: Device, scale_dtype: str, act_order: bool = False) -> None:
        super().__init__(spec, device, scale_dtype, act_order)
        self._engine = spec.engine(device, scale_dtype, act_order)
        self.method = self._engine.method
        self._residual_tokens = self._engine.fused_tokens(spec.dtype).residual

    @property
    def nbytes(self) -> int:
        return super().nbytes + (self._map.sources.nbytes + self._map.places.nbytes if self._map else 0)

    def _hold(self, state: State) -> None:
        self._bind(self._engine.resident(self._stored(state)), state)

    def _bind(self, resident: QuantTensors[Tensor], state: State) -> None:
        spec, freeze = self._spec, self._framework.parameter
        self._resident = resident.map(freeze)
        self._extras = {name: freeze(state[name]) for name in _EXTRAS if name in state}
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
        state = {name: _as_dtype(framework, tensor, specs[name].dtype) for name, tensor in state.items()}
        self._engine.overwrite(self._matrix(expert), self._stored(state))
        self._writes += 1
        framework.mark_changed(self._resident.codes)
        if G_IDX in state:
            framework.assign(self._extras[G_IDX], state[G_IDX])
        if "input_scale" in state:
            self._set_input_scale(state["input_scale"].item(), expert)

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
        seen = self._engine, self._writes

        def dequantize(dtype: str, expert: int = 0) -> Tensor:
            if (self._engine, self._writes) != seen:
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
        if not engine.matrix.invariant:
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


class ExpertStack(EngineWeight):
    """One matrix of each of a rank's experts, with their biases. They are written and read one at a time."""

    def state_dict(self) -> dict[str, Tensor]:
        framework, specs = self._framework, self._specs()
        held = {name: tensor.detach() for name, tensor in self._tensors.items()}
        is_plain = specs == {name: (tuple(t.shape), framework.dtype(t)) for name, t in held.items()}
        if is_plain and not self._map and len(self._written) == self._spec.experts:
            return held
        state = self._blank({name: spec for name, spec in specs.items() if name not in _EXTRAS})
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
        extras = {name: spec for name, spec in self._specs().items() if name in _EXTRAS}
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
        self._overwrite({name: copy(t) for name, t in state.items() if name not in _EXTRAS}, expert)

    def _converted(self, spec: WeightSpec, device: Device) -> QuantizedWeight[Tensor]:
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


class FloatWeight(QuantizedWeight[Tensor]):
    """An unquantized linear layer's weight, which the framework's own matmul takes."""

    method = UNQUANTIZED

    def _hold(self, state: State) -> None:
        self._tensors = {name: self._framework.parameter(tensor) for name, tensor in state.items()}
        self._operands, self._must_be_invariant = list(self._tensors.values()), wants_invariance()

    def _read(self, expert: int = 0) -> dict[str, Tensor]:
        return {name: tensor.detach() for name, tensor in self._tensors.items()}

    def _overwrite(self, state: State, expert: int = 0) -> None:
        self._framework.assign(self._tensors["weight"], state["weight"])
        self._framework.mark_changed(self._tensors["weight"])

    def _dequantize(self, dtype: str, expert: int = 0) -> Tensor:
        return self._framework.copy(self._tensors["weight"], dtype=dtype)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        check_operands(self._framework, self._device, self.out_features, self.in_features, x, bias)
        return self._float_product(x, bias)

    def _float_product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._must_be_invariant:  # This waits for a call, since a checkpoint may yet bring a scheme.
            raise ValueError(
                f"an unquantized layer takes the framework's matmul, which is not batch-invariant, as "
                f"{INVARIANT_VARIABLE}=1 asks; give it a scheme"
            )
        return self._framework.float_linear(x, self._tensors["weight"], bias)


class MetaWeight(FloatWeight):
    """On the meta device, where tensors have names and shapes alone. Its layer replaces it to load."""

    method = Method("meta", "the method is chosen once the weight is on a real device")


def build_weight(spec: WeightSpec, state: State) -> QuantizedWeight[Tensor]:
    """Holds a state in the plain layout, in the way that suits its spec and device."""
    device = spec.framework.device(state["weight"])
    weight = _without_tensors(spec, device, scale_dtype_of(spec.framework, state), G_IDX in state)
    weight._hold(state)
    return weight


def blank_weight(
    spec: WeightSpec, device: Device, scale_dtype: str, act_order: bool
) -> QuantizedWeight[Tensor]:
    """A weight to load into, whose every value is NaN."""
    weight = _without_tensors(spec, device, scale_dtype, act_order)
    weight._clear()
    return weight


def _without_tensors(spec: WeightSpec, device: Device, scale_dtype: str, act_order: bool) -> Any:
    if act_order:
        check_act_order(spec.config, G_IDX)
    kind = (
        ExpertStack if spec.experts else EngineWeight if spec.config or spec.layer == "mot" else FloatWeight
    )
    return (MetaWeight if device.platform == "meta" else kind)(spec, device, scale_dtype, act_order)


def scale_dtype_of(framework: Framework, state: State) -> str:
    return framework.dtype(state.get("weight_scale", state["weight"]))


def bias_in(framework: Framework, bias: Tensor | None, dtype: str) -> Tensor | None:
    """In the result's dtype. One that no result can have is left for the usual checks."""
    return _as_dtype(framework, bias, dtype) if bias is not None and dtype in FLOAT_DTYPES else bias


def _as_dtype(framework: Framework, tensor: Tensor, dtype: str) -> Tensor:
    return tensor if framework.dtype(tensor) == dtype else framework.copy(tensor, dtype=dtype)


def check_weight(framework: Framework, weight: QuantizedWeight) -> None:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"expected the QuantizedWeight that quantize() returns, got {type(weight).__name__}")
    if weight._framework.name != framework.name:
        raise TypeError(f"expected a {framework.name} weight, got a {weight._framework.name} one")


def _unpickle(version: int, framework: Framework, *saved: Any) -> QuantizedWeight[Tensor]:
    """Pickles name this function, so it stays here."""
    if version > PICKLE_VERSION:
        raise ValueError(f"this weight was saved in format {version} by a newer qlayers; upgrade to open it")
    spec, (state, fp8) = WeightSpec.from_plain(framework, *saved[:5], *saved[7:]), saved[5:7]
    return opened_weight(spec, state | {name: framework.reinterpret(state[name], fp8[name]) for name in fp8})


def opened_weight(spec: WeightSpec, state: State) -> QuantizedWeight[Tensor]:
    """From a pickle. A method that was forced on one machine may not exist on this one."""
    is_lost = spec.framework.device(state["weight"]).platform == "cpu" and spec.forced != "framework"
    return build_weight(spec._replace(forced=None) if is_lost else spec, state)
