"""A layer that is built empty, and loaded and reloaded through its parameters.

`load_checkpoint` and `save_checkpoint` use these private members:

- `_shard`: the parts (shard id, whole size, the rank's rows), K, and the rank's columns.
- `_adopt(config, act_order)`: takes on a checkpoint's config.
- `_load(name, tensor, shard_id, window)`: what the loaders call. With a `window`, such as
  `_shard.window(index, format, act_order)`, the tensor stands for only that much of the part.
- `_part_states()`: the rank's slice of each part, at the config's own grain.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import nan
from typing import Any

import numpy as np

from qlayers._config import QuantConfig, get_config, weight_format
from qlayers._framework import Device, Tensor, check_shape, check_tensor, filled
from qlayers._host import to_array, to_tensor
from qlayers._layer import LinearMixin
from qlayers._parallel.cutting import Source, check_float_weight, crop_floats
from qlayers._parallel.sharding import Shard, ShardId, Window, window_steps
from qlayers._parallel.staging import Stage
from qlayers._recipe import Recipe, State, check_act_order
from shared_kernels.dlpack import ITEM_BYTES
from shared_kernels.formats import FLOAT_DTYPES


class Loader:
    """A parameter's `weight_loader`. It knows a name, so it still works once that parameter is replaced."""

    def __init__(self, layer: "LoadingMixin", name: str) -> None:
        self._layer, self._name = weakref.proxy(layer), name  # a cycle would keep a dropped model's memory

    def __call__(self, param: Tensor, tensor: Tensor, shard_id: ShardId = None) -> None:
        """Takes the checkpoint's whole tensor, of one part or of all, and keeps this rank's share."""
        own = getattr(param, "weight_loader", None)
        loader = own if isinstance(own, Loader) else self
        loader._layer._load(loader._name, tensor, shard_id)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # the copy of a layer makes its own


class LoadingMixin(LinearMixin):
    """Floats, which are a bias and an unquantized weight, are written as they come. They begin as NaN,
    which tells whether they were filled in some other way. Quantized planes wait in a `Stage`.
    """

    def __init__(
        self,
        recipe: Recipe,
        shard: Shard,
        device: Device,
        bias: bool,
        act_order: bool,
        scale_dtype: str | None,
        prefix: str,
    ) -> None:
        stage = _stage(recipe, shard, act_order, scale_dtype)
        blank = filled(self._framework, (shard.n,), nan, recipe.dtype, device) if bias else None
        super().__init__(stage.recipe.blank(device, stage.scale_dtype, act_order), blank)
        self.prefix, self._shard, self._stage, self._asked_scale_dtype = prefix, shard, stage, scale_dtype
        self._written: set[tuple[str, int]] = set()  # the floats that came, by name and part
        self._pending = True
        self._register_weight()

    def process_weights_after_loading(self) -> None:
        """Makes all that was loaded take effect, or raises RuntimeError naming what has not come."""
        if not self._pending:
            return
        missing = (self._stage.missing() if self.quant_config else []) + self._missing_floats()
        if missing:
            ids = [part.id for part in self._shard.parts]
            named = ", ".join(name if ids[i] is None else f"{name} (shard {ids[i]!r})" for name, i in missing)
            state = "is half reloaded, and still needs" if self._stage.loaded else "never loaded"
            raise RuntimeError(f"{self.prefix or type(self).__name__} {state} {named}")
        if self._stage.pieces:
            self._commit()
        self._pending = False

    def restore_weights_for_rl_loading(self) -> None:
        """Opens the layer for loading again. Nothing moves, and parts that are not reloaded stay."""
        self._pending = True

    def dequantized_weight(self) -> Tensor:
        if self._pending and self._weight_is_pending():
            self.process_weights_after_loading()
        return super().dequantized_weight()

    def _load(
        self, name: str, tensor: Tensor, shard_id: ShardId = None, window: Window | None = None
    ) -> None:
        framework, owner = self._framework, self.prefix or type(self).__name__
        label = f"{owner}.{name}" + ("" if shard_id is None else f" (shard {shard_id!r})")
        height, rows = self._shard.locate(shard_id, owner)
        if self._parameters.get(name) is None:
            raise ValueError(f"{owner} has no {name}")
        if isinstance(tensor, np.ndarray) and tensor.dtype.name in ITEM_BYTES:
            tensor = tensor.view(np.uint8) if tensor.dtype.name == "float8_e8m0fnu" else tensor
            tensor = to_tensor(framework, tensor, Device("cpu"))
        if not isinstance(tensor, framework.tensor_type):
            check_tensor(framework, tensor, label, [])
        if window and self.quant_config and name != "bias":
            steps = window_steps(weight_format(self.quant_config, "float32"))
            if any(side.start % step for side, step in zip(window, steps, strict=True)):
                raise ValueError(f"{window} of {label} does not begin at a multiple of {steps}")
        source = Source(tensor, label, window or Window(range(height), range(self._shard.k)), rows)
        self._materialize(tensor, label)
        if name == "bias" or self.quant_config is None:
            self._write_floats(name, source)
        else:
            self._stage.add(name, source, self._weight._device)
        self._pending = True
        if self._stage.pieces and self._stage.is_full:
            self._commit()
        if (scale := self._stage.input_scale) is not None:
            self._weight._set_input_scale(scale)

    def _adopt(self, config: QuantConfig | None, act_order: bool = False) -> None:
        """Empties the weight and gives it this config, unless only a static input scale's value differs."""
        own = self.quant_config
        if own and config and own.input_scale and config.input_scale:
            own = get_config(own, input_scale=config.input_scale)
        if (own, self._stage.act_order) != (config, act_order):
            self._empty(self._stage.recipe._replace(config=config), act_order, self._weight._device)

    def _empty(self, recipe: Recipe, act_order: bool, device: Device) -> None:
        stage = _stage(recipe, self._shard, act_order, self._asked_scale_dtype)
        self._weight = stage.recipe.blank(device, stage.scale_dtype, act_order)
        self._stage, self._pending = stage, True
        self._written = {entry for entry in self._written if entry[0] == "bias"}
        self._register_weight()

    def _materialize(self, tensor: Tensor, label: str) -> None:
        """A layer on the meta device moves to where its first tensor is."""
        framework, device = self._framework, self._framework.device(tensor)
        if device.platform == "meta":
            raise ValueError(f"{label} is on the meta device, so it has no values to load")
        if self._weight._device.platform == "meta":
            if self._has_meta_bias():
                bias = filled(framework, (self._shard.n,), nan, self._input_dtype, device)
                self._parameters["bias"] = framework.parameter(bias)
            self._empty(self._stage.recipe, self._stage.act_order, device)

    def _has_meta_bias(self) -> bool:
        bias = self._parameters["bias"]
        return bias is not None and self._framework.device(bias).platform == "meta"

    def _write_floats(self, name: str, source: Source) -> None:
        framework, target, top = self._framework, self._parameters[name].detach(), source.window.rows.start
        if name == "bias":
            check_tensor(framework, source.tensor, source.label, FLOAT_DTYPES)
            check_shape(source.tensor, source.label, [len(source.window.rows)])
        else:
            check_float_weight(self._stage.recipe, source)
        for index, rows in source.rows.items():
            if name == "bias":
                piece = source.tensor.detach()[rows.start - top : rows.stop - top]
            else:
                piece = crop_floats(self._stage.recipe, source, Window(rows, self._shard.columns))
            piece = framework.copy(piece, framework.device(target), framework.dtype(target))
            with framework.ops.scope(target):
                target[self._float_index(name, index)] = piece
            self._written.add((name, index))

    def _float_index(self, name: str, index: int) -> tuple[slice, ...]:
        rows = self._shard.local(index)
        return (slice(None), rows) if name == "weight" and self._framework.transposed else (rows,)

    def _missing_floats(self) -> list[tuple[str, int]]:
        framework, missing = self._framework, []
        for name in ["bias"] if self.quant_config else ["weight", "bias"]:
            for index in range(len(self._shard.parts)):
                if (tensor := self._parameters[name]) is not None and (name, index) not in self._written:
                    real = framework.device(tensor).platform != "meta"
                    if not (real and framework.all_finite(tensor.detach()[self._float_index(name, index)])):
                        missing.append((name, index))
        return missing

    def _weight_is_pending(self) -> bool:
        if self.quant_config:
            return bool(self._stage.pieces) or not self._stage.loaded
        return any(name == "weight" for name, _ in self._missing_floats())

    def _commit(self) -> None:
        weight, framework = self._weight, self._framework
        state = self._stage.state(weight._device, weight.state_dict)
        if "input_scale" in weight._tensors:  # a weight that is built anew needs one
            assert weight.config and weight.config.input_scale
            state["input_scale"] = filled(
                framework, (1,), weight.config.input_scale, "float32", weight._device
            )
        weight._overwrite(state)
        self._stage.settle(weight._scale_dtype)
        self._register_weight()

    def _take_state(self, state: State, prefix: str) -> None:
        framework, parts = self._framework, range(len(self._shard.parts))
        self._weight._check(state, prefix)
        self._materialize(state["weight"], prefix + "weight")
        if "weight_scale" in state:
            scales = self._stage.exact(to_array(framework, state["weight_scale"]), prefix + "weight_scale")
            state = {**state, "weight_scale": to_tensor(framework, scales, Device("cpu"))}
        self._weight._overwrite({name: framework.copy(t, self._weight._device) for name, t in state.items()})
        if config := self.quant_config:
            self._stage.settle(self._weight._scale_dtype)
            self._stage.input_scales = dict.fromkeys(parts, config.input_scale) if config.input_scale else {}

    def _weight_parameters(self) -> dict[str, Tensor]:
        """A prepack holds the scales too. Empty parameters then stand for them, and carry their loaders."""
        framework, weight, parameters = self._framework, self._weight, {}
        for name, (_, dtype) in weight._specs().items():
            tensor = weight._tensors.get(name, self._parameters.get(name))
            if name not in weight._tensors and not (
                tensor is not None
                and (0 in tensor.shape, framework.dtype(tensor), framework.device(tensor))
                == (True, dtype, weight._device)
            ):
                tensor = framework.parameter(framework.empty((0,), dtype, weight._device))
            parameters[name] = tensor
        return parameters

    def _register_weight(self) -> None:
        super()._register_weight()
        self._attach_loaders()

    def _attach_loaders(self) -> None:
        for name in [*self._registered, "bias"]:
            tensor = self._parameters.get(name)
            if tensor is not None and getattr(tensor, "weight_loader", None) is None:
                tensor.weight_loader = Loader(self, name)

    @contextmanager
    def _converting(self, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        was_meta = self._has_meta_bias()
        with super()._converting(convert):
            yield
        if was_meta or self._has_meta_bias():
            self._written = {entry for entry in self._written if entry[0] != "bias"}
            self._parameters["bias"].detach().fill_(nan)
        self._attach_loaders()

    def _convert_weight(self, device: Device, dtype: str) -> None:
        weight, stage = self._weight, self._stage
        if (device, dtype) == (weight._device, self._input_dtype):
            return
        forced = stage.recipe.forced
        if device.platform != weight._device.platform and "meta" not in (
            device.platform,
            weight._device.platform,
        ):
            forced = None
        stage.recipe = recipe = stage.recipe._replace(dtype=dtype, forced=forced)
        untouched = recipe.config and not (stage.loaded or stage.pieces or stage.input_scales)
        if untouched or "meta" in (device.platform, weight._device.platform):
            self._empty(recipe, stage.act_order, device)
        elif recipe.config:
            weight._move(device)
        else:
            self._weight = recipe.build({"weight": self._framework.copy(self.weight, device, dtype)})  # type: ignore[attr-defined]


def _stage(recipe: Recipe, shard: Shard, act_order: bool, scale_dtype: str | None) -> Stage:
    if act_order:
        check_act_order(recipe.config, "act_order")
    recipe = recipe._replace(grain=shard.grain(recipe.config, act_order))
    return Stage(recipe, shard, act_order, scale_dtype or recipe.dtype, fixed=scale_dtype is not None)
