"""A layer's weight, quantized or not, and the linear function over it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

from qlayers._config import ConfigLike, QuantConfig, get_config, weight_format
from qlayers._engine import Engine, check_operands
from qlayers._framework import Device, Framework, Tensor, check_shape, check_tensor
from qlayers._methods import UNQUANTIZED, Method, method_on
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import FLOAT_DTYPES, Planes

NAMES = Planes("weight", "weight_scale", "weight_zero_point", "weight_outer_scale")
PICKLE_VERSION = 1


class QuantizedWeight(ABC):
    """What `quantize` returns."""

    config: QuantConfig | None
    method: Method
    out_features: int
    in_features: int
    _framework: Framework
    _device: Device
    _dtype: str  # of the float weight that it came from
    _resident: Planes[Tensor]

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return sum(prod(t.shape) * ITEM_BYTES[self._framework.dtype(t)] for t in self._resident.present())

    def state_dict(self) -> dict[str, Tensor]:
        """Codes, scales and zero points in the plain layout, under a layer's names for them."""
        return _by_name(self._plain())

    def dequantize(self) -> Tensor:
        """The values that the codes stand for: float32, in the framework's orientation."""
        return self._dequantize("float32")

    def to(self, device: Any) -> "QuantizedWeight":
        """A copy on `device`, named as the framework names devices."""
        plain = self._plain().map(lambda tensor: self._framework.copy(tensor, device))
        return _build(self._framework, self.config, self.out_features, self.in_features, self._dtype, plain)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self._summary()})"

    def __reduce__(self) -> tuple[Any, ...]:
        config = self.config and self.config.to_dict()
        sizes = self.out_features, self.in_features
        return _unpickle, (PICKLE_VERSION, self._framework, config, *sizes, self._dtype, self.state_dict())

    def _summary(self) -> str:
        settings = self.config.to_dict() if self.config else {}
        details = {"in_features": self.in_features, "out_features": self.out_features, **settings}
        described = (f"{key}={value}" for key, value in details.items() if value is not None)
        return ", ".join([*described, f"method={self.method.name}"])

    def _move(self, device: Device) -> None:
        """In place, so that layers which share this weight go on sharing it."""
        if device != self._device:
            self.__dict__.update(vars(self.to(device)))

    @abstractmethod
    def _names(self) -> list[str]: ...

    @abstractmethod
    def _plain(self) -> Planes[Tensor]: ...

    @abstractmethod
    def _dequantize(self, dtype: str) -> Tensor: ...

    @abstractmethod
    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor: ...

    @abstractmethod
    def _load(self, state: Mapping[str, Tensor], prefix: str) -> None:
        """Takes new values in the plain layout, all of them or none."""


class _Quantized(QuantizedWeight):
    config: QuantConfig

    def __init__(self, engine: Engine, config: QuantConfig, dtype: str, plain: Planes[Tensor]) -> None:
        self.config, self.method, self.out_features, self.in_features = (
            config,
            engine.method,
            engine.n,
            engine.k,
        )
        self._engine, self._framework, self._device, self._dtype = (
            engine,
            engine.framework,
            engine.device,
            dtype,
        )
        self._resident = engine.resident(plain).map(engine.framework.parameter)

    def _names(self) -> list[str]:
        return list(_by_name(self._engine.format.planes(self.out_features, self.in_features)))

    def _plain(self) -> Planes[Tensor]:
        return self._engine.plain(self._resident)

    def _dequantize(self, dtype: str) -> Tensor:
        return self._engine.dequantize(self._plain(), dtype)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._framework.needs_gradient(x, bias):
            forward = partial(self._engine.linear, self._resident)
            return self._framework.with_gradient(forward, self._dequantize, x, bias)
        return self._engine.linear(self._resident, x, bias)

    def _load(self, state: Mapping[str, Tensor], prefix: str) -> None:
        framework, n, k = self._framework, self.out_features, self.in_features
        specs = _by_name(self._engine.format.planes(n, k))
        check_names(state, list(specs), prefix)
        for name, spec in specs.items():
            dtypes = FLOAT_DTYPES if spec.dtype in FLOAT_DTYPES else [spec.dtype]
            check_tensor(framework, state[name], prefix + name, dtypes)
            check_shape(state[name], prefix + name, spec.shape)
        plain = _from_names(state).map(lambda tensor: framework.copy(tensor, self._device))
        if framework.dtype(plain.scales) == self._engine.format.scale_dtype:
            self._engine.overwrite(self._resident, plain)
        else:  # Casting the scales would change the weights.
            self.__dict__.update(vars(_build(framework, self.config, n, k, self._dtype, plain)))


class _Unquantized(QuantizedWeight):
    config, method = None, UNQUANTIZED

    def __init__(self, framework: Framework, n: int, k: int, weight: Tensor) -> None:
        self.out_features, self.in_features = n, k
        self._framework, self._device, self._dtype = (
            framework,
            framework.device(weight),
            framework.dtype(weight),
        )
        self._resident = Planes(framework.parameter(weight))

    def _names(self) -> list[str]:
        return [NAMES.codes]

    def _plain(self) -> Planes[Tensor]:
        return Planes(self._resident.codes.detach())

    def _dequantize(self, dtype: str) -> Tensor:
        return self._framework.copy(self._resident.codes, dtype=dtype)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        check_operands(self._framework, self._device, self.out_features, self.in_features, x, bias)
        return self._framework.float_linear(x, self._resident.codes, bias)

    def _load(self, state: Mapping[str, Tensor], prefix: str) -> None:
        check_names(state, self._names(), prefix)
        check_tensor(self._framework, state[NAMES.codes], prefix + NAMES.codes, FLOAT_DTYPES)
        check_shape(state[NAMES.codes], prefix + NAMES.codes, self._resident.codes.shape)
        self._framework.assign(self._resident.codes, state[NAMES.codes])


def check_float_weight(framework: Framework, weight: Tensor, name: str, config: QuantConfig | None) -> None:
    check_tensor(framework, weight, name, FLOAT_DTYPES)
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise ValueError(f"{name} must be a matrix with no empty side, got shape {list(weight.shape)}")
    if config:
        method_on(framework.device(weight))
        if not framework.all_finite(weight):
            raise ValueError(f"{name} holds NaN or inf, so it cannot be quantized")


def quantize(framework: Framework, weight: Tensor, config: ConfigLike | None, name: str) -> QuantizedWeight:
    config = get_config(config)
    check_float_weight(framework, weight, name, config)
    n, k = weight.shape[::-1] if framework.transposed else weight.shape
    if config is None:
        return _Unquantized(framework, n, k, framework.copy(weight))
    dtype = framework.dtype(weight)
    engine = Engine(framework, framework.device(weight), weight_format(config, dtype), n, k)
    return _Quantized(engine, config, dtype, engine.quantize(weight))


def check_weight(framework: Framework, weight: QuantizedWeight) -> None:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"expected the QuantizedWeight that quantize() returns, got {type(weight).__name__}")
    if weight._framework.name != framework.name:
        raise TypeError(f"expected a {framework.name} weight, got a {weight._framework.name} one")


def _build(
    framework: Framework, config: QuantConfig | None, n: int, k: int, dtype: str, plain: Planes[Tensor]
) -> QuantizedWeight:
    if config is None:
        return _Unquantized(framework, n, k, plain.codes)
    format = weight_format(config, framework.dtype(plain.scales))
    return _Quantized(Engine(framework, framework.device(plain.codes), format, n, k), config, dtype, plain)


def _unpickle(version: int, *saved: Any) -> QuantizedWeight:
    """Saved pickles name this function, so it stays here."""
    if version > PICKLE_VERSION:
        raise ValueError(f"this weight was saved in format {version} by a newer qlayers; upgrade to open it")
    framework, config, n, k, dtype, state = saved
    return _build(framework, get_config(config), n, k, dtype, _from_names(state))


def _by_name(planes: Planes[Any]) -> dict[str, Any]:
    return {name: plane for name, plane in zip(NAMES.present(), planes, strict=True) if plane is not None}


def _from_names(state: Mapping[str, Tensor]) -> Planes[Tensor]:
    return NAMES.map(state.get)


def check_names(state: Mapping[str, Tensor], expected: list[str], prefix: str) -> None:
    if sorted(state) != sorted(expected):
        needs, given = ([prefix + name for name in names] for names in (expected, state))
        raise ValueError(f"this layer's weight loads from {needs} together, got {given}")
