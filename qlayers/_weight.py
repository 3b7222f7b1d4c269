"""A layer's weight, quantized or not, and the linear function over it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple

from qlayers._activations import quantized_input
from qlayers._config import ConfigLike, QuantConfig, activation_format, get_config, weight_format
from qlayers._engine import Engine, check_operands
from qlayers._framework import Device, Framework, Tensor, check_shape, check_tensor
from qlayers._methods import UNQUANTIZED, Method, make_engine
from qlayers._stamp import stamp_text
from shared_kernels.backend import Matrix
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import FLOAT_DTYPES, Planes, TensorSpec

# Every name that a weight's tensors can have in a state dict.
NAMES = (
    "weight",
    "weight_scale",
    "weight_scale_inv",
    "weight_zero_point",
    "weight_outer_scale",
    "input_scale",
)
PICKLE_VERSION = 1
State = Mapping[str, Tensor]


class Recipe(NamedTuple):
    """All there is to a weight besides its tensors."""

    framework: Framework
    config: QuantConfig | None
    n: int
    k: int
    dtype: str  # of the float weight that it came from
    forced: str | None = None  # the method that the user asked for

    def engine(self, device: Device, scale_dtype: str) -> Engine:
        assert self.config
        matrix = Matrix(
            weight_format(self.config, scale_dtype), self.n, self.k, activation_format(self.config)
        )
        return make_engine(self.framework, device, matrix, self.config, self.forced)

    def build(self, state: State) -> "QuantizedWeight":
        return _Quantized(self, state) if self.config else _Unquantized(self, state)

    def plane_names(self) -> Planes[str]:
        # Block FP8 checkpoints have always called their scales so, though they multiply.
        inverse = self.config and self.config.name == "block_wise_fp8"
        return Planes("weight", "weight_scale" + ("_inv" if inverse else ""), *NAMES[3:5])

    def by_name(self, planes: Planes[Any]) -> dict[str, Any]:
        named = zip(self.plane_names().present(), planes, strict=True)
        return {name: plane for name, plane in named if plane is not None}


class QuantizedWeight(ABC):
    """What `quantize` returns."""

    method: Method
    _tensors: dict[str, Tensor]  # what stays in memory, as frozen parameters

    def __init__(self, recipe: Recipe, state: State) -> None:
        self._recipe, self._framework = recipe, recipe.framework
        self._device = recipe.framework.device(state["weight"])
        self.config, self.out_features, self.in_features = recipe.config, recipe.n, recipe.k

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
        return (self._recipe._replace(forced=None) if moved else self._recipe).build(state)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self._summary()})"

    def __reduce__(self) -> tuple[Any, ...]:
        framework, config, n, k, dtype, forced = self._recipe
        # Paddle cannot pickle FP8, so it travels as bytes.
        state = self.state_dict()
        fp8 = {
            name: framework.dtype(t) for name, t in state.items() if framework.dtype(t).startswith("float8")
        }
        state |= {name: framework.reinterpret(state[name], "uint8") for name in fp8}
        return _unpickle, (
            PICKLE_VERSION,
            framework,
            config and config.to_dict(),
            n,
            k,
            dtype,
            forced,
            state,
            fp8,
        )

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
        self._check_names(state, prefix)
        for name, (shape, dtype) in self._specs().items():
            check_tensor(
                self._framework,
                state[name],
                prefix + name,
                FLOAT_DTYPES if dtype in FLOAT_DTYPES else [dtype],
            )
            check_shape(state[name], prefix + name, shape)
        self._overwrite({name: self._framework.copy(tensor, self._device) for name, tensor in state.items()})

    def _stamp(self) -> str | None:
        return None

    def _check_names(self, state: State, prefix: str) -> None:
        if state.keys() != self._specs().keys():
            needs, given = ([prefix + name for name in names] for names in (self._specs(), state))
            raise ValueError(f"this layer's weight loads from {needs} together, got {given}")

    @abstractmethod
    def _specs(self) -> dict[str, TensorSpec]: ...

    @abstractmethod
    def _overwrite(self, state: State) -> None: ...

    @abstractmethod
    def _dequantize(self, dtype: str) -> Tensor: ...

    @abstractmethod
    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor: ...

    @abstractmethod
    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor: ...


class _Quantized(QuantizedWeight):
    def __init__(self, recipe: Recipe, state: State) -> None:
        super().__init__(recipe, state)
        plain, freeze = recipe.plane_names().map(state.get), recipe.framework.parameter
        self._engine = recipe.engine(self._device, recipe.framework.dtype(plain.scales))
        self.method = self._engine.method
        self._resident = self._engine.resident(plain).map(freeze)
        self._tensors = recipe.by_name(self._resident)
        if "input_scale" in state:
            self._tensors["input_scale"] = freeze(state["input_scale"])
        self._input_scale = self._tensors.get("input_scale")

    def state_dict(self) -> dict[str, Tensor]:
        state = self._recipe.by_name(self._engine.plain(self._resident))
        if self._input_scale is not None:
            state["input_scale"] = self._input_scale
        return {name: tensor.detach() for name, tensor in state.items()}

    def _stamp(self) -> str:
        return stamp_text(self._engine.matrix.format, self._specs())

    def _specs(self) -> dict[str, TensorSpec]:
        format, n, k = self._engine.matrix[:3]
        specs = self._recipe.by_name(format.planes(n, k))
        return specs if self._input_scale is None else {**specs, "input_scale": TensorSpec((1,), "float32")}

    def _overwrite(self, state: State) -> None:
        framework, recipe = self._framework, self._recipe
        assert recipe.config
        scale_name = recipe.plane_names().present()[1]
        scale_dtype = weight_format(recipe.config, framework.dtype(state[scale_name])).scale_dtype
        # Only float32 is ever cast to, which loses nothing. A scale that can keep its dtype does.
        widen = {name for name, spec in self._specs().items() if spec.dtype == "float32"}
        widen -= set() if scale_dtype == "float32" else {scale_name}
        state = {
            name: framework.copy(t, dtype="float32") if name in widen else t for name, t in state.items()
        }
        if self._input_scale is not None:
            self.config = get_config(recipe.config, input_scale=state["input_scale"].tolist()[0])
            self._recipe = recipe = recipe._replace(config=self.config)
        if scale_dtype != self._engine.matrix.format.scale_dtype:
            self.__dict__.update(vars(recipe.build(state)))
            return
        self._engine.overwrite(self._resident, recipe.plane_names().map(state.get))
        if self._input_scale is not None:
            framework.assign(self._input_scale, state["input_scale"])

    def _dequantize(self, dtype: str) -> Tensor:
        plain = self._engine.plain(self._resident)
        return self._engine.dequantize(plain, dtype, transposed=self._framework.transposed)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._framework.needs_gradient(x, bias):
            forward = partial(self._engine.linear, self._resident, input_scale=self._input_scale)
            return self._framework.with_gradient(forward, self._dequantize, x, bias)
        return self._engine.linear(self._resident, x, bias, self._input_scale)

    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor:
        return quantized_input(self._engine, self._resident, x, bias, dtype)


class _Unquantized(QuantizedWeight):
    method = UNQUANTIZED

    def __init__(self, recipe: Recipe, state: State) -> None:
        super().__init__(recipe, state)
        self._tensors = {"weight": recipe.framework.parameter(state["weight"])}

    def state_dict(self) -> dict[str, Tensor]:
        return {"weight": self._tensors["weight"].detach()}

    def _specs(self) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec(tuple(self._tensors["weight"].shape), self._recipe.dtype)}

    def _overwrite(self, state: State) -> None:
        self._framework.assign(self._tensors["weight"], state["weight"])

    def _dequantize(self, dtype: str) -> Tensor:
        return self._framework.copy(self._tensors["weight"], dtype=dtype)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        check_operands(self._framework, self._device, self.out_features, self.in_features, x, bias)
        return self._framework.float_linear(x, self._tensors["weight"], bias)

    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor:
        raise TypeError("an unquantized layer takes float activations, not (codes, scales)")


def recipe_for(
    framework: Framework, weight: Tensor, config: ConfigLike | None, name: str, forced: str | None = None
) -> Recipe:
    """Raises if this float weight cannot be quantized."""
    config = get_config(config)
    check_tensor(framework, weight, name, FLOAT_DTYPES)
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise ValueError(f"{name} must be a matrix with no empty side, got shape {list(weight.shape)}")
    n, k = weight.shape[::-1] if framework.transposed else weight.shape
    recipe = Recipe(framework, config, n, k, framework.dtype(weight), forced)
    if config:
        recipe.engine(framework.device(weight), recipe.dtype)
        if not framework.all_finite(weight):
            raise ValueError(f"{name} holds NaN or inf, so it cannot be quantized")
    return recipe


def quantize(
    framework: Framework, weight: Tensor, config: ConfigLike | None, name: str, forced: str | None = None
) -> QuantizedWeight:
    recipe, device = recipe_for(framework, weight, config, name, forced), framework.device(weight)
    if recipe.config is None:
        return recipe.build({"weight": framework.copy(weight)})
    state = recipe.by_name(
        recipe.engine(device, recipe.dtype).quantize(weight, transposed=framework.transposed)
    )
    if recipe.config.input_scale is not None:
        state["input_scale"] = framework.empty((1,), "float32", device)
        state["input_scale"][0] = recipe.config.input_scale
    return recipe.build(state)


def check_weight(framework: Framework, weight: QuantizedWeight) -> None:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"expected the QuantizedWeight that quantize() returns, got {type(weight).__name__}")
    if weight._framework.name != framework.name:
        raise TypeError(f"expected a {framework.name} weight, got a {weight._framework.name} one")


def _unpickle(version: int, *saved: Any) -> QuantizedWeight:
    """Saved pickles name this function, so it stays here."""
    if version > PICKLE_VERSION:
        raise ValueError(f"this weight was saved in format {version} by a newer qlayers; upgrade to open it")
    framework, config, n, k, dtype, forced, state, fp8 = saved
    state |= {name: framework.reinterpret(state[name], fp8_dtype) for name, fp8_dtype in fp8.items()}
    # A method forced on one machine may not exist on this one.
    if forced and framework.device(state["weight"]).platform == "cpu" and forced != "framework":
        forced = None
    return Recipe(framework, get_config(config), n, k, dtype, forced).build(state)
