"""A layer that is built empty, and loaded and reloaded through its parameters.

`load_checkpoint` and `save_checkpoint` use these private members:

- `_shard`: the parts (shard id, whole size, the rank's rows), K, and the rank's columns.
- `_adopt(config, act_order)`: takes on a checkpoint's config.
- `_load(name, tensor, shard_id, window)`: what the loaders call. With a `window`, such as
  `_shard.window(...)` or `_shard.float_window(...)`, the tensor stands for only that much of the part.
- `_shard.local(index)`: where a part lies in the rank's `state_dict()`.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from math import nan
from typing import Any

from qlayers._config.config import QuantConfig, weight_format, with_scale_of
from qlayers._framework.host import loaded_tensor, to_array, to_tensor
from qlayers._framework.protocol import Device, Tensor, filled
from qlayers._layers.memory import MemoryMixin, new_stage
from qlayers._sharding.cutting import Source
from qlayers._sharding.floats import FloatParts
from qlayers._sharding.shard import Shard, ShardId, Window, window_steps
from qlayers._weight.spec import State, WeightSpec
from qlayers._weight.weight import blank_weight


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


class LoadingMixin(MemoryMixin):
    """Floats are written as they come. Codes and scales wait until the weight is whole."""

    def __init__(
        self,
        spec: WeightSpec,
        shard: Shard,
        device: Device,
        bias: bool,
        act_order: bool,
        scale_dtype: str | None,
        prefix: str,
    ) -> None:
        stage = new_stage(spec, shard, act_order, scale_dtype)
        super().__init__(blank_weight(stage.spec, device, stage.scale_dtype, act_order))
        if bias:
            blank = filled(self._framework, (shard.n,), nan, spec.dtype, device)
            self._parameters["bias"] = self._framework.parameter(blank)
        self.prefix, self._shard, self._stage, self._asked_scale_dtype = prefix, shard, stage, scale_dtype
        self._floats = {name: FloatParts(self._framework, shard) for name in ("weight", "bias")}
        self._pending = True
        self._register_weight()

    def process_weights_after_loading(self) -> None:
        """Makes all that was loaded take effect, or raises RuntimeError naming what has not come."""
        self._finish_loading()

    def _finish_loading(self) -> None:
        """For this layer's own weight and bias, whatever layers it holds."""
        if not self._pending:
            return
        missing = self._stage.missing() if self.quant_config else self._missing_floats("weight")
        missing += self._missing_floats("bias")
        if missing:
            ids = [part.id for part in self._shard.parts]
            named = ", ".join(name if ids[i] is None else f"{name} (shard {ids[i]!r})" for name, i in missing)
            again = self._stage.loaded and self._stage.pieces
            state = "is half reloaded, and still needs" if again else "never loaded"
            raise RuntimeError(f"{self.prefix or type(self).__name__} {state} {named}")
        self._allocate(self._framework.device(self._parameters["weight"]))  # if it was filled with no loader
        if self._stage.pieces:
            self._commit()
        self._pending = False

    def restore_weights_for_rl_loading(self) -> None:
        """Opens the layer for loading again. Nothing moves, and parts that are not reloaded stay."""
        self._stage.drop_unfinished()
        self._pending = True

    def dequantized_weight(self) -> Tensor:
        if self._pending and self._weight_is_pending():
            self._finish_loading()
        return super().dequantized_weight()

    def _load(
        self, name: str, tensor: Tensor, shard_id: ShardId = None, window: Window | None = None
    ) -> None:
        framework, owner = self._framework, self.prefix or type(self).__name__
        label = f"{owner}.{name}" + ("" if shard_id is None else f" (shard {shard_id!r})")
        height, rows = self._shard.locate(shard_id, owner)
        if self._parameters.get(name) is None:
            raise ValueError(f"{owner} has no {name}")
        tensor = loaded_tensor(framework, tensor, label)
        if window and self.quant_config and name != "bias":
            steps = window_steps(weight_format(self.quant_config, "float32"))
            if any(side.start % step for side, step in zip(window, steps, strict=True)):
                raise ValueError(f"{window} of {label} does not begin at a multiple of {steps}")
        source = Source(tensor, label, window or Window(range(height), range(self._shard.k)), rows)
        self._materialize(tensor, label)
        if name == "bias":
            self._floats[name].write(self._parameters[name], source)
        elif self.quant_config is None:
            with self._weight._editing() as floats:
                self._floats[name].write(floats, source)
        else:
            self._stage.add(name, source, self._weight._device)
        self._pending = True
        if self._stage.pieces and self._stage.is_full:
            self._commit()
        if (scale := self._stage.input_scale) is not None:
            self._weight._set_input_scale(scale)
        if self.quant_config or len(self._floats["weight"].written) == len(self._shard.parts):
            self._finish_if_whole()

    def _finish_if_whole(self) -> None:
        """Leaves nothing to the first call, which a graph could not do."""
        if self._pending and self._weight._device.platform != "meta" and not self._weight_is_pending():
            lacks_scale = self.quant_config and self._stage.missing()
            self._pending = bool(lacks_scale or self._has_meta_bias() or self._missing_floats("bias"))

    def _adopt(self, config: QuantConfig | None, act_order: bool = False) -> None:
        """Empties the weight and gives it this config, unless only a static input scale's value differs."""
        if (with_scale_of(self.quant_config, config), self._stage.act_order) != (config, act_order):
            self._empty(self._stage.spec._replace(config=config), act_order, self._weight._device)

    def _missing_floats(self, name: str) -> list[tuple[str, int]]:
        if len(self._floats[name].written) == len(self._shard.parts):
            return []
        tensor = self._parameters[name] if name == "bias" else self._weight.state_dict()[name]
        return [(name, index) for index in self._floats[name].missing(tensor)]

    def _weight_is_pending(self) -> bool:
        if self.quant_config:
            return bool(self._stage.pieces) or not self._stage.loaded
        return bool(self._missing_floats("weight"))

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

    def _weight_state(self) -> dict[str, Tensor]:
        if self._stage.pieces and not self._stage.missing():  # reloaded parts, which a forward would use
            self._commit()
        return super()._weight_state()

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

    def _register_weight(self) -> None:
        super()._register_weight()
        self._attach_loaders()

    def _attach_loaders(self) -> None:
        for name in [*self._registered, "bias"]:
            tensor = self._parameters.get(name)
            if tensor is not None and getattr(tensor, "weight_loader", None) is None:
                tensor.weight_loader = Loader(self, name)

    @contextmanager
    def _weight_hidden(self) -> Iterator[None]:
        with super()._weight_hidden():
            yield
        self._attach_loaders()  # the framework may have replaced the bias
