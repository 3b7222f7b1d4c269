"""`QuantizedWeight`: what all weights share, which kind holds a given one, and their pickle."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import nan, prod
from typing import Any, Generic

import numpy as np

from qlayers._config.config import get_config
from qlayers._engines.engine import Method
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import (
    Device,
    Framework,
    Tensor,
    TensorT,
    check_shape,
    check_tensor,
    filled,
)
from qlayers._packing.fields import check_scales
from qlayers._weight.products import Products
from qlayers._weight.spec import G_IDX, State, WeightSpec, check_act_order
from qlayers._weight.stamp import stamp_text
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import FLOAT_DTYPES, TensorSpec

PICKLE_VERSION = 2
FLOATS_ONLY = "an unquantized layer takes float activations, not (codes, scales)"
_KINDS: dict[str, Any] = {}  # the subclasses, which import this module


class Revision:
    """Stands for a weight's values until they change. A graph would be compiled anew for each count."""


class QuantizedWeight(Products, Generic[TensorT]):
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
    _revision = Revision()  # An engine's weight has its own.
    _form: str | None = None  # how a graph reads the operands, if an engine holds the weight
    _residual_tokens = 0  # up to which a graph leaves a residual to the product

    def __init_subclass__(cls, _kind: str | None = None) -> None:
        super().__init_subclass__()
        if _kind:
            _KINDS[_kind] = cls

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
        floats = self._framework.copy(self._read()["weight"], device, spec.dtype)
        return build_weight(spec._replace(invariant=self._is_invariant), {"weight": floats})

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

    @contextmanager
    def _editing(self, expert: int = 0) -> Iterator[Tensor]:
        """An unquantized matrix as floats in the framework's orientation, to write into."""
        yield self._tensors["weight"].detach()

    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor:
        raise TypeError(FLOATS_ONLY)

    def _norm_tokens(self, dtype: str) -> int:
        """Up to how many tokens a norm is worth leaving to the product."""
        return 0

    @property
    def _is_invariant(self) -> bool:
        return self._spec.invariant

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
    kind = "stack" if spec.experts else "engine" if spec.config or spec.layer == "mot" else "floats"
    return _KINDS["meta" if device.platform == "meta" else kind](spec, device, scale_dtype, act_order)


def scale_dtype_of(framework: Framework, state: State) -> str:
    return framework.dtype(state.get("weight_scale", state["weight"]))


def bias_in(framework: Framework, bias: Tensor | None, dtype: str) -> Tensor | None:
    """In the result's dtype. One that no result can have is left for the usual checks."""
    return as_dtype(framework, bias, dtype) if bias is not None and dtype in FLOAT_DTYPES else bias


def as_dtype(framework: Framework, tensor: Tensor, dtype: str) -> Tensor:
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
