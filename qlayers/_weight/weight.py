"""A layer's weight, quantized or not, and the linear function over it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import nan, prod
from typing import Any

import numpy as np

from qlayers._config.config import ConfigLike, get_config
from qlayers._engines.engine import Method, QuantizedRows, check_operands
from qlayers._engines.selection import UNQUANTIZED
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device, Framework, Tensor, check_shape, check_tensor, filled
from qlayers._ops.activations import quantized_input, quantized_rows
from qlayers._packing.columns import ColumnMap, check_groups
from qlayers._packing.fields import check_scales
from qlayers._weight.spec import G_IDX, MoTWeightSpec, ScaleLayout, State, WeightSpec, check_act_order
from qlayers._weight.spec import NAMES as NAMES
from qlayers._weight.stamp import stamp_text
from qlayers._weight.traced import traced_text
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import FLOAT_DTYPES, QuantTensors, TensorSpec, ceil_div

PICKLE_VERSION = 2
RELOADED = (
    "a quantized weight needed for gradient computation has been modified by an inplace operation: "
    "it was reloaded or moved after the forward pass"
)


class QuantizedWeight(ABC):
    """What `quantize` returns."""

    method: Method
    _tensors: dict[str, Tensor]  # what stays in memory, as frozen parameters
    _operands: list[Tensor]  # all that a product reads
    _form: str | None = None  # for graphs, if an engine holds the weight: see `traced`

    def __init__(self, spec: WeightSpec, state: State) -> None:
        self._spec, self._framework = spec, spec.framework
        self._device = spec.framework.device(state["weight"])
        self.config, self.out_features, self.in_features = spec.config, spec.n, spec.k
        self._act_order = G_IDX in state
        # Only integer schemes heed it: the others have a scale dtype of their own.
        self._scale_dtype = spec.framework.dtype(state.get("weight_scale", state["weight"]))

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return sum(prod(t.shape) * ITEM_BYTES[self._framework.dtype(t)] for t in self._tensors.values())

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]:
        """Codes, scales and zero points in the plain layout, under a layer's names for them."""

    def dequantize(self) -> Tensor:
        """The values that the codes stand for: float32, in the framework's orientation."""
        return self._dequantize("float32")

    def to(self, device: Any) -> "QuantizedWeight":
        """A copy on `device`, named as the framework names devices."""
        state = {name: self._framework.copy(t, device) for name, t in self.state_dict().items()}
        moved = self._framework.device(state["weight"]).platform != self._device.platform
        return build_weight(self._spec._replace(forced=None) if moved else self._spec, state)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self._summary()})"

    def __reduce__(self) -> tuple[Any, ...]:
        framework, config, n, k, dtype, forced, scale_layout = self._spec
        # Paddle cannot pickle FP8, so it travels as bytes.
        state = self.state_dict()
        fp8 = {
            name: framework.dtype(t) for name, t in state.items() if framework.dtype(t).startswith("float8")
        }
        state |= {name: framework.reinterpret(state[name], "uint8") for name in fp8}
        settings, lie = config and config.to_dict(), scale_layout and tuple(scale_layout)
        saved = framework, settings, n, k, dtype, forced, state, fp8, lie, self._spec.layer
        return _unpickle, (PICKLE_VERSION, *saved)

    def _summary(self) -> str:
        settings = self.config.to_dict() if self.config else {}
        details = {"in_features": self.in_features, "out_features": self.out_features, **settings}
        described = (f"{key}={value}" for key, value in details.items() if value is not None)
        return ", ".join([*described, f"method={self.method.name}"])

    def _move(self, device: Device) -> None:
        """In place, so that layers which share this weight go on sharing it."""
        if device != self._device:
            self.__dict__.update(vars(self.to(device)))

    def _load(self, state: State, prefix: str) -> None:
        """Takes new values in the plain layout, all of them or none."""
        self._check(state, prefix)
        self._overwrite({name: self._framework.copy(tensor, self._device) for name, tensor in state.items()})

    def _check(self, state: State, prefix: str) -> None:
        self._check_names(state, prefix)
        for name, (shape, dtype) in self._specs().items():
            dtypes = FLOAT_DTYPES if dtype in FLOAT_DTYPES else [dtype]
            check_tensor(self._framework, state[name], prefix + name, dtypes)
            check_shape(state[name], prefix + name, shape)
            if name.startswith("weight") and "scale" in name:
                check_scales(to_array(self._framework, state[name]), prefix + name)

    def _set_input_scale(self, scale: float) -> None:
        """In place."""
        assert self.config
        self.config = get_config(self.config, input_scale=scale)
        self._spec = self._spec._replace(config=self.config)
        self._tensors["input_scale"].detach().fill_(scale)

    @contextmanager
    def _editing(self) -> Iterator[Tensor]:
        """An unquantized weight as floats in the framework's orientation, to write into."""
        yield self._tensors["weight"].detach()

    def _stamp(self) -> str | None:
        if self.config is None:
            return None
        return stamp_text(self._spec.format(self._scale_dtype), self._specs(), self._spec.offset)

    def _check_names(self, state: State, prefix: str) -> None:
        if state.keys() != self._specs().keys():
            needs, given = ([prefix + name for name in names] for names in (self._specs(), state))
            raise ValueError(f"this layer's weight loads from {needs} together, got {given}")

    def _specs(self) -> dict[str, TensorSpec]:
        return self._spec.state_specs(self._scale_dtype, self._act_order)

    @abstractmethod
    def _overwrite(self, state: State) -> None:
        """Takes checked tensors on its own device. Without an `input_scale`, it keeps its own."""

    @abstractmethod
    def _dequantize(self, dtype: str) -> Tensor: ...

    @abstractmethod
    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor: ...

    @abstractmethod
    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor: ...


_FLOATS_ONLY = "an unquantized layer takes float activations, not (codes, scales)"


class EngineWeight(QuantizedWeight):
    _sources: Tensor = None  # a column map's, on the device
    _places: Tensor = None
    _writes = 0

    def __init__(self, spec: WeightSpec, state: State) -> None:
        super().__init__(spec, state)
        freeze = spec.framework.parameter
        self._engine = spec.engine(self._device, self._scale_dtype, self._act_order)
        self.method = self._engine.method
        self._resident = self._engine.resident(self._store(state)).map(freeze)
        self._extra_tensors = {name: freeze(state[name]) for name in ("input_scale", G_IDX) if name in state}
        self._tensors = spec.by_name(self._resident) | self._extra_tensors
        self._input_scale = self._tensors.get("input_scale")
        held = (
            self._resident._asdict()
            | self._extra_tensors
            | {"sources": self._sources, "places": self._places}
        )
        held = {name: tensor for name, tensor in held.items() if tensor is not None}
        self._operands = list(held.values())
        self._form = traced_text(spec, self.method.name, self._scale_dtype, list(held))

    def state_dict(self) -> dict[str, Tensor]:
        state = self._spec.by_name(self._plain()) | self._extra_tensors
        return {name: tensor.detach() for name, tensor in state.items()}

    def _store(self, state: State) -> QuantTensors[Tensor]:
        """The tensors for the engine."""
        return self._spec.tensor_names().map(state.get)

    def _plain(self) -> QuantTensors[Tensor]:
        return self._engine.plain(self._resident)

    def _stored_columns(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """x with the columns that the engine's matrix has. The operands are checked before any launch."""
        return x

    def _stored_rows(self, x: tuple[Tensor, ...], dtype: str) -> QuantizedRows:
        """The same for `(codes, scales)`."""
        if self._spec.config is None:
            raise TypeError(_FLOATS_ONLY)
        return quantized_rows(self._engine, x, dtype)

    def _overwrite(self, state: State) -> None:
        framework, spec = self._framework, self._spec
        scale_name = spec.tensor_names().present()[1]
        specs = spec.state_specs(framework.dtype(state[scale_name]), self._act_order)
        # Only float32 is ever cast to, which loses nothing. A scale that can keep its dtype does.
        state = {
            name: t if framework.dtype(t) == specs[name].dtype else framework.copy(t, dtype="float32")
            for name, t in state.items()
        }
        if "input_scale" in state:
            assert spec.config
            spec = spec._replace(config=get_config(spec.config, input_scale=state["input_scale"].item()))
        if specs != self._specs():
            self.__dict__.update(vars(build_weight(spec, state)))
            return
        self._write(state)
        for name in self._extra_tensors.keys() & state.keys():
            framework.assign(self._extra_tensors[name], state[name])
        self._spec, self.config = spec, spec.config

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


class ColumnPermutedWeight(EngineWeight):
    """Stored under a column map, which nothing outside it sees."""

    _map: ColumnMap

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._map.sources.nbytes + self._map.places.nbytes

    def _store(self, state: State) -> QuantTensors[Tensor]:
        """The map follows the state, in place."""
        framework, spec, (format, _, width) = self._framework, self._spec, self._engine.matrix[:3]
        group = spec.format(self._scale_dtype).block[1]
        groups = ceil_div(spec.span, group)
        if self._act_order:
            g_idx = to_array(framework, state[G_IDX])
            check_groups(g_idx, G_IDX, group, groups)
        else:
            g_idx = np.arange(spec.offset, spec.span) // group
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

    def _plain(self) -> QuantTensors[Tensor]:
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


class EngineFloatWeight(EngineWeight):
    """Floats that an engine holds as codes of 16 or 32 bits, so that a row mapping can multiply by them."""

    def __init__(self, spec: WeightSpec, state: State) -> None:
        super().__init__(spec, state)
        self._tensors = {"weight": self._resident.codes}  # Its scale is always 1.

    def state_dict(self) -> dict[str, Tensor]:
        return {"weight": self._dequantize(self._spec.dtype)}

    @contextmanager
    def _editing(self) -> Iterator[Tensor]:
        state = self.state_dict()
        yield state["weight"]
        self._overwrite(state)

    def _store(self, state: State) -> QuantTensors[Tensor]:
        return self._engine.quantize(state["weight"], transposed=self._framework.transposed)

    def _overwrite(self, state: State) -> None:
        self._write(state)

    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor:
        raise TypeError(_FLOATS_ONLY)


class FloatWeight(QuantizedWeight):
    method = UNQUANTIZED

    def __init__(self, spec: WeightSpec, state: State) -> None:
        super().__init__(spec, state)
        self._tensors = {name: spec.framework.parameter(tensor) for name, tensor in state.items()}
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


class MetaWeight(FloatWeight):
    """On the meta device, where tensors have names and shapes alone. Its layer replaces it to load."""

    method = Method("meta", "the method is chosen once the weight is on a real device")


def build_weight(spec: WeightSpec, state: State) -> QuantizedWeight:
    """Holds a state in the plain layout, in the way that suits its spec and device."""
    if spec.framework.device(state["weight"]).platform == "meta":
        return MetaWeight(spec, state)
    if G_IDX in state:
        check_act_order(spec.config, G_IDX)
    if spec.config is None:
        return (FloatWeight if spec.layer == "linear" else EngineFloatWeight)(spec, state)
    return (ColumnPermutedWeight if G_IDX in state or spec.offset else EngineWeight)(spec, state)


def blank_weight(
    spec: WeightSpec, device: Device, scale_dtype: str, act_order: bool = False
) -> QuantizedWeight:
    """A weight to load into. Every value is NaN, so that it cannot pass for a loaded one."""
    state = {}
    for name, (shape, dtype) in spec.state_specs(scale_dtype, act_order).items():
        value = nan if "scale" in name or spec.config is None else 0
        state[name] = filled(spec.framework, shape, value, dtype, device)
    if spec.config and act_order:
        groups = np.arange(spec.k, dtype=np.int32) // spec.config.group_size
        state[G_IDX] = to_tensor(spec.framework, groups, device)
    return build_weight(spec, state)


def spec_for(
    framework: Framework, weight: Tensor, config: ConfigLike | None, name: str, forced: str | None = None
) -> WeightSpec:
    """Raises if this float weight cannot be quantized."""
    config = get_config(config)
    check_tensor(framework, weight, name, FLOAT_DTYPES)
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise ValueError(f"{name} must be a matrix with no empty side, got shape {list(weight.shape)}")
    n, k = weight.shape[::-1] if framework.transposed else weight.shape
    spec = WeightSpec(framework, config, n, k, framework.dtype(weight), forced)
    if config:
        spec.engine(framework.device(weight), spec.dtype)
        if not framework.all_finite(weight):
            raise ValueError(f"{name} holds NaN or inf, so it cannot be quantized")
    return spec


def quantize(
    framework: Framework, weight: Tensor, config: ConfigLike | None, name: str, forced: str | None = None
) -> QuantizedWeight:
    return quantize_by(spec_for(framework, weight, config, name, forced), weight)


def quantize_by(spec: WeightSpec, weight: Tensor) -> QuantizedWeight:
    """For a weight that `spec_for` has passed."""
    framework, device = spec.framework, spec.framework.device(weight)
    if spec.config is None:
        return build_weight(spec, {"weight": framework.copy(weight)})
    state = spec.by_name(spec.engine(device, spec.dtype).quantize(weight, transposed=framework.transposed))
    if spec.config.input_scale is not None:
        state["input_scale"] = framework.empty((1,), "float32", device)
        state["input_scale"][0] = spec.config.input_scale
    return build_weight(spec, state)


def check_weight(framework: Framework, weight: QuantizedWeight) -> None:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"expected the QuantizedWeight that quantize() returns, got {type(weight).__name__}")
    if weight._framework.name != framework.name:
        raise TypeError(f"expected a {framework.name} weight, got a {weight._framework.name} one")


def _unpickle(version: int, *saved: Any) -> QuantizedWeight:
    """Saved pickles name this function, so it stays here."""
    if version > PICKLE_VERSION:
        raise ValueError(f"this weight was saved in format {version} by a newer qlayers; upgrade to open it")
    framework, config, n, k, dtype, forced, state, fp8 = saved[:8]
    scale_layout = ScaleLayout(*saved[8]) if version > 1 and saved[8] else None
    state |= {name: framework.reinterpret(state[name], fp8_dtype) for name, fp8_dtype in fp8.items()}
    # A method forced on one machine may not exist on this one.
    if forced and framework.device(state["weight"]).platform == "cpu" and forced != "framework":
        forced = None
    kind = MoTWeightSpec if saved[9:] == ("mot",) else WeightSpec
    return build_weight(kind(framework, get_config(config), n, k, dtype, forced, scale_layout), state)
