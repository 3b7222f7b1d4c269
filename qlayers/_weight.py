"""A layer's weight, quantized or not, and the linear function over it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

from qlayers._config import ConfigLike, get_config
from qlayers._framework import Device, Framework, Tensor, check_shape, check_tensor
from qlayers._host import to_array
from qlayers._host_codes import check_scales
from qlayers._methods import Method
from qlayers._recipe import G_IDX, Grain, MoTRecipe, Recipe, State
from qlayers._recipe import NAMES as NAMES
from qlayers._stamp import stamp_text
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import FLOAT_DTYPES, TensorSpec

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
    _form: str | None = None  # for graphs, if an engine holds the weight: see `_forms`

    def __init__(self, recipe: Recipe, state: State) -> None:
        self._recipe, self._framework = recipe, recipe.framework
        self._device = recipe.framework.device(state["weight"])
        self.config, self.out_features, self.in_features = recipe.config, recipe.n, recipe.k
        self._act_order = G_IDX in state
        # Only integer schemes heed it: the others have a scale dtype of their own.
        self._scale_dtype = recipe.framework.dtype(state.get("weight_scale", state["weight"]))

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
        framework, config, n, k, dtype, forced, grain = self._recipe
        # Paddle cannot pickle FP8, so it travels as bytes.
        state = self.state_dict()
        fp8 = {
            name: framework.dtype(t) for name, t in state.items() if framework.dtype(t).startswith("float8")
        }
        state |= {name: framework.reinterpret(state[name], "uint8") for name in fp8}
        settings, lie = config and config.to_dict(), grain and tuple(grain)
        saved = framework, settings, n, k, dtype, forced, state, fp8, lie, self._recipe.layer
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
        self._recipe = self._recipe._replace(config=self.config)
        self._tensors["input_scale"].detach().fill_(scale)

    @contextmanager
    def _editing(self) -> Iterator[Tensor]:
        """An unquantized weight as floats in the framework's orientation, to write into."""
        yield self._tensors["weight"].detach()

    def _stamp(self) -> str | None:
        if self.config is None:
            return None
        return stamp_text(self._recipe.format(self._scale_dtype), self._specs(), self._recipe.offset)

    def _check_names(self, state: State, prefix: str) -> None:
        if state.keys() != self._specs().keys():
            needs, given = ([prefix + name for name in names] for names in (self._specs(), state))
            raise ValueError(f"this layer's weight loads from {needs} together, got {given}")

    def _specs(self) -> dict[str, TensorSpec]:
        return self._recipe.specs(self._scale_dtype, self._act_order)

    @abstractmethod
    def _overwrite(self, state: State) -> None:
        """Takes checked tensors on its own device. Without an `input_scale`, it keeps its own."""

    @abstractmethod
    def _dequantize(self, dtype: str) -> Tensor: ...

    @abstractmethod
    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor: ...

    @abstractmethod
    def _quantized_linear(self, x: tuple[Tensor, ...], bias: Tensor | None, dtype: str) -> Tensor: ...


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
    return quantize_by(recipe_for(framework, weight, config, name, forced), weight)


def quantize_by(recipe: Recipe, weight: Tensor) -> QuantizedWeight:
    """For a weight that `recipe_for` has passed."""
    framework, device = recipe.framework, recipe.framework.device(weight)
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
    framework, config, n, k, dtype, forced, state, fp8 = saved[:8]
    grain = Grain(*saved[8]) if version > 1 and saved[8] else None
    state |= {name: framework.reinterpret(state[name], fp8_dtype) for name, fp8_dtype in fp8.items()}
    # A method forced on one machine may not exist on this one.
    if forced and framework.device(state["weight"]).platform == "cpu" and forced != "framework":
        forced = None
    kind = MoTRecipe if saved[9:] == ("mot",) else Recipe
    return kind(framework, get_config(config), n, k, dtype, forced, grain).build(state)
