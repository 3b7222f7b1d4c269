"""A linear layer's side of the lifecycle in `qlayers._sharding`: its loaders' arguments, and its bias."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import nan
from typing import Any

from qlayers._config.config import QuantConfig, weight_format
from qlayers._framework.host import loaded_tensor
from qlayers._framework.protocol import Device, Tensor, TensorT, fill, filled
from qlayers._layers.linear import LinearMixin
from qlayers._sharding.cutting import Source
from qlayers._sharding.lifecycle import LifecycleMixin, Missing
from qlayers._sharding.pending import PendingWeight
from qlayers._sharding.shard import Shard, ShardId, Window, window_steps
from qlayers._sharding.sharded import ShardedWeight, linear_of_format_1
from qlayers._weight.floats import FloatWeight
from qlayers._weight.weight import build_weight


class LoadingMixin(LifecycleMixin, LinearMixin[TensorT]):
    """The bias is an ordinary parameter, which the framework casts, moves and loads."""

    def __init__(self, sharded: ShardedWeight, bias: bool, prefix: str) -> None:
        vars(self)["_sharded"] = {"": sharded}
        super().__init__(sharded.weight)
        self.prefix, self._pending = prefix, True
        if bias:
            blank = filled(self._framework, (sharded.shard.n,), nan, self._input_dtype, self._device)
            self._parameters["bias"] = self._framework.parameter(blank)
            self._attach_loaders()

    def dequantized_weight(self) -> TensorT:
        """The rank's share of the weight, in float32: `[N, K]` in torch and `[K, N]` in Paddle."""
        if self._stage.pieces or any(name != "input_scale" for name, _ in self._sharded[""].missing(None)):
            self._finish_loading()
        return super().dequantized_weight()

    @property
    def _shard(self) -> Shard:
        return self._sharded[""].shard

    @property
    def _stage(self) -> PendingWeight:
        return self._sharded[""].stage

    def _load(
        self, name: str, tensor: Tensor, shard_id: ShardId = None, window: Window | None = None
    ) -> None:
        """With a `window`, the tensor stands for only that much of the part."""
        label = f"{self._owner}.{name}" + ("" if shard_id is None else f" (shard {shard_id!r})")
        height, rows = self._shard.locate(shard_id, self._owner)
        if self._parameters.get(name) is None:
            raise ValueError(f"{self._owner} has no {name}")
        tensor = loaded_tensor(self._framework, tensor, label)
        if window and self.quant_config and name != "bias":
            steps = window_steps(weight_format(self.quant_config, "float32"))
            if any(side.start % step for side, step in zip(window, steps, strict=True)):
                raise ValueError(f"{window} of {label} does not begin at a multiple of {steps}")
        self._materialize(tensor, label)
        self._receive(
            "", name, Source(tensor, label, window or Window(range(height), range(self._shard.k)), rows)
        )
        # Looking for NaN in float parts that have not come would slow the load.
        if self.quant_config or all(
            ("weight", key) in self._sharded[""].written for key in self._stage.parts(0)
        ):
            self._finish_if_whole()

    _weight_loader = _load

    def _adopt(
        self, config: QuantConfig | None, act_order: bool = False, scale_dtype: str | None = None
    ) -> None:
        self._expect("", config, self._device, scale_dtype, act_order)

    def _complaint(self, missing: Missing) -> str:
        named = ", ".join(name if id is None else f"{name} (shard {id!r})" for name, _, id in missing)
        is_reloading = self._stage.loaded and self._stage.pieces
        return f"is half reloaded, and still needs {named}" if is_reloading else f"never loaded {named}"

    def _prepare_calls(self) -> None:
        self._allocate(
            self._framework.device(self._parameters["weight"])
        )  # It may have been filled directly.

    def _allocate(self, device: Device) -> None:
        """Float parameters stay the same ones where the framework allows it, as they may be tied."""
        if self._device.platform != "meta":
            return
        if self._has_meta_bias():
            self._parameters["bias"] = self._with_memory(self._parameters["bias"], device)
        spec, placeholder = self._stage.spec, self._weight._tensors["weight"]
        # An engine keeps MoT's floats in a form of its own.
        if spec.config or (spec.layer != "linear" and self._lazy.lacks_memory(placeholder)):
            super()._allocate(device)
            return
        floats = self._with_memory(placeholder, device)
        weight = self._sharded[""].weight = build_weight(spec, {"weight": floats.detach()})
        if isinstance(weight, FloatWeight):
            weight._tensors["weight"] = weight._operands[0] = floats
        self._register_weight()

    def _with_memory(self, parameter: Tensor, device: Device) -> Tensor:
        if not self._lazy.lacks_memory(parameter):
            return parameter
        blank = filled(self._framework, tuple(parameter.shape), nan, self._input_dtype, device)
        return self._lazy.materialize(parameter, blank)

    def _has_meta_bias(self) -> bool:
        bias = self._parameters["bias"]
        return bias is not None and self._framework.device(bias).platform == "meta"

    @contextmanager
    def _converting(self, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        was_meta = self._has_meta_bias()
        with super()._converting(convert):
            yield
            if was_meta:  # The framework's new memory must not pass for a loaded bias.
                fill(self._framework, self._parameters["bias"], nan)

    def _register_weight(self) -> None:
        self._weight = self._sharded[""].weight
        super()._register_weight()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_stage" in state:  # Format 1 had other attributes.
            state["_sharded"], state["_tp"] = {"": linear_of_format_1(state)}, state.pop("_group")
        super().__setstate__(state)
