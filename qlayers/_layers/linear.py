"""The logic of `Linear`, which each framework mixes into its own module class."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self

from qlayers._config.config import ConfigLike, QuantConfig
from qlayers._engines.engine import Method
from qlayers._framework.modes import Modes, follow_autocast
from qlayers._framework.protocol import Device, Framework, Models, Module, Tensor, check_shape, check_tensor
from qlayers._weight.spec import NAMES
from qlayers._weight.stamp import STAMP, check_stamp, stamp_tensor
from qlayers._weight.weight import QuantizedWeight, check_weight, quantize
from shared_kernels.formats import FLOAT_DTYPES


class LinearMixin:
    """A frozen linear layer over a quantized weight."""

    _framework: ClassVar[Framework]
    _models: ClassVar[Models]
    _modes: ClassVar[Modes]
    training: bool
    _parameters: Any  # the module's own dict, which each framework types differently

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None) -> None:
        check_weight(self._framework, weight)
        if bias is not None:
            check_bias(self._framework, bias, "bias", weight._spec.dtype, weight._device, weight.out_features)
        super().__init__()
        self._weight = weight
        self._input_dtype = weight._spec.dtype
        self._register_weight()
        frozen = None if bias is None else self._framework.parameter(self._framework.copy(bias))
        self._parameters["bias"] = frozen

    @classmethod
    def from_float(cls, linear: Module, config: ConfigLike | None, *, method: str | None = None) -> Self:
        """A quantized copy of the framework's linear layer, on the same device. `method` forces one."""
        check_float_linear(cls, linear)
        layer = cls(
            quantize(cls._framework, linear.weight, config, f"the weight of {linear}", method), linear.bias
        )
        layer.training = linear.training
        return layer

    @property
    def in_features(self) -> int:
        return self._weight.in_features

    @property
    def out_features(self) -> int:
        return self._weight.out_features

    @property
    def quant_config(self) -> QuantConfig | None:
        return self._weight.config

    @property
    def method(self) -> Method:
        return self._weight.method

    def dequantized_weight(self) -> Tensor:
        """float32, in the framework's orientation."""
        return self._weight.dequantize()

    def forward(self, x: Tensor | tuple[Tensor, ...], out_dtype: Any = None) -> Tensor:
        """x is a float tensor, or `(codes, scales)`, for which `out_dtype` defaults to the layer's dtype."""
        return self._product(x, self._parameters["bias"], out_dtype)

    def _product(self, x: Tensor | tuple[Tensor, ...], bias: Tensor | None, out_dtype: Any) -> Tensor:
        """Every layer's product with its weight goes through here."""
        framework, weight, own = self._framework, self._current_weight(), self._input_dtype
        if self._modes.any():
            own, (x, bias) = follow_autocast(framework, self._modes, own, x, bias)
            weight = self._modes.traceable(weight)
        if isinstance(x, tuple):
            dtype = own if out_dtype is None else framework.dtype_name(out_dtype)
            if bias is not None and dtype != own and dtype in FLOAT_DTYPES:
                bias = framework.copy(bias, dtype=dtype)
            return weight._quantized_linear(x, bias, dtype)
        if out_dtype is not None or not isinstance(x, framework.tensor_type) or framework.dtype(x) != own:
            check_tensor(framework, x, "x", [own])
            check_out_dtype(framework, x, out_dtype)
        return weight._linear(x, bias)

    def extra_repr(self) -> str:
        return f"{self._weight._summary()}, bias={self._parameters['bias'] is not None}"

    def _weight_parameters(self) -> dict[str, Tensor]:
        return self._weight._tensors

    def _register_weight(self) -> None:
        self._registered = tensors = self._weight_parameters()
        for name in NAMES:
            if name in tensors:
                self._parameters[name] = tensors[name]
            else:
                self._parameters.pop(name, None)

    def _current_weight(self) -> QuantizedWeight:
        """The weight, once it is sure that the parameters are its tensors."""
        weight, parameters = self._weight, self._parameters
        for name, tensor in weight._tensors.items():
            if parameters.get(name) is not tensor:
                self._follow_weight()
        return weight

    def _follow_weight(self) -> None:
        """Catches up with a layer that shares the weight and has moved it."""
        for name, tensor in self._registered.items():
            if self._parameters.get(name) is not tensor:
                raise RuntimeError(
                    f"a quantized layer's {name} cannot be assigned; load a state dict into it"
                )
        self._register_weight()

    @contextmanager
    def _converting(self, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Follows `.to()`, around the framework's own conversion of the other parameters."""
        probe = convert(self._framework.empty((1,), self._input_dtype, self._weight._device))
        self._convert_weight(self._framework.device(probe), self._framework.dtype(probe))
        self._register_weight()
        self._input_dtype = self._framework.dtype(probe)
        with self._weight_hidden():
            yield

    def _convert_weight(self, device: Device, dtype: str) -> None:
        """A cast changes the dtype of inputs and outputs: codes and scales keep theirs."""
        self._weight._move(device)

    def _weight_state(self) -> dict[str, Tensor]:
        self._follow_weight()
        state, stamp = self._weight.state_dict(), self._weight._stamp()
        return {**state, STAMP: stamp_tensor(self._framework, stamp)} if stamp else state

    def _load_weight(self, state: Mapping[str, Tensor], prefix: str) -> None:
        if STAMP in state:
            check_stamp(self._framework, state[STAMP], self._weight._stamp() or "a float weight", prefix)
        self._take_state({name: tensor for name, tensor in state.items() if name != STAMP}, prefix)
        self._register_weight()

    def _take_state(self, state: Mapping[str, Tensor], prefix: str) -> None:
        self._weight._load(state, prefix)

    def _weight_in(self, state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
        return {name: state[prefix + name] for name in (*NAMES, STAMP) if prefix + name in state}

    @contextmanager
    def _weight_hidden(self) -> Iterator[None]:
        """Lets the framework treat the other parameters in its usual way."""
        everything = self._parameters
        vars(self)["_parameters"] = {name: p for name, p in everything.items() if name not in NAMES}
        try:
            yield
        finally:
            vars(self)["_parameters"] = {**everything, **self._parameters}

    def __getstate__(self) -> dict[str, Any]:
        # The weight pickles itself in the plain layout, which opens on any device.
        parameters = {name: None if name in NAMES else tensor for name, tensor in self._parameters.items()}
        return {**vars(self), "_parameters": parameters, "_registered": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        self._register_weight()


def check_float_linear(layer_type: type[LinearMixin], linear: Module) -> None:
    if not isinstance(linear, layer_type._models.linear_type):
        given = f"{type(linear).__module__}.{type(linear).__name__}"
        raise TypeError(f"expected a {layer_type._framework.name}.nn.Linear, got {given}")
    if has_own_forward(layer_type._models, linear):
        raise TypeError(
            f"{type(linear).__name__} has a forward of its own, which a quantized layer would drop"
        )


def has_own_forward(models: Models, linear: Module) -> bool:
    plain: Any = models.linear_type
    return type(linear).forward is not plain.forward or "forward" in vars(linear)


def check_bias(framework: Framework, bias: Tensor, name: str, dtype: str, device: Device, n: int) -> None:
    check_tensor(framework, bias, name, [dtype], device)
    check_shape(bias, name, [n])


def check_out_dtype(framework: Framework, x: Tensor, out_dtype: Any) -> None:
    if out_dtype is not None:
        name = "a float x, whose dtype the result has,"
        check_tensor(framework, x, name, [framework.dtype_name(out_dtype)])
