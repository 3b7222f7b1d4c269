"""The memory of a layer that is built empty: how it is first given, and how it is moved and cast."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import nan
from typing import ClassVar

from qlayers._framework.protocol import Device, Lazy, Tensor, filled
from qlayers._layers.linear import LinearMixin
from qlayers._sharding.floats import FloatParts
from qlayers._sharding.pending import PendingWeight
from qlayers._sharding.shard import Shard
from qlayers._weight.spec import WeightSpec, check_act_order
from qlayers._weight.weight import FloatWeight, blank_weight, build_weight


class MemoryMixin(LinearMixin):
    _lazy: ClassVar[Lazy]
    _shard: Shard
    _stage: PendingWeight
    _floats: dict[str, FloatParts]
    _asked_scale_dtype: str | None
    _pending: bool

    def _empty(self, spec: WeightSpec, act_order: bool, device: Device) -> None:
        stage = new_stage(spec, self._shard, act_order, self._asked_scale_dtype)
        self._weight = blank_weight(stage.spec, device, stage.scale_dtype, act_order)
        self._stage, self._pending = stage, True
        self._floats["weight"].written.clear()
        self._register_weight()

    def _materialize(self, tensor: Tensor, label: str) -> None:
        """A layer on the meta device gets memory with its first tensor."""
        if (device := self._framework.device(tensor)).platform == "meta":
            raise ValueError(f"{label} is on the meta device, so it has no values to load")
        self._allocate(self._lazy.home(device))

    def _allocate(self, device: Device) -> None:
        """Float parameters stay the same ones where the framework allows it, as they may be tied."""
        if self._weight._device.platform != "meta":
            return
        if self._has_meta_bias():
            self._parameters["bias"] = self._with_memory(self._parameters["bias"], device)
        spec, placeholder = self._stage.spec, self._weight._tensors["weight"]
        # An engine keeps MoT's floats in a form of its own.
        if spec.config or (spec.layer != "linear" and self._lazy.lacks_memory(placeholder)):
            self._empty(spec, self._stage.act_order, device)
            return
        floats = self._with_memory(placeholder, device)
        self._weight = build_weight(spec, {"weight": floats.detach()})
        if isinstance(self._weight, FloatWeight):
            self._weight._tensors["weight"] = self._weight._operands[0] = floats
        self._register_weight()

    def _with_memory(self, parameter: Tensor, device: Device) -> Tensor:
        if not self._lazy.lacks_memory(parameter):
            return parameter
        blank = filled(self._framework, tuple(parameter.shape), nan, self._input_dtype, device)
        return self._lazy.materialize(parameter, blank)

    def _has_meta_bias(self) -> bool:
        bias = self._parameters["bias"]
        return bias is not None and self._framework.device(bias).platform == "meta"

    def _weight_parameters(self) -> dict[str, Tensor]:
        """A prepack holds the scales too. Empty parameters then stand for them, and carry their loaders."""
        held = self._weight._tensors
        specs = self._weight._specs().items()
        return {
            name: held[name] if name in held else self._stand_in(name, spec.dtype) for name, spec in specs
        }

    def _stand_in(self, name: str, dtype: str) -> Tensor:
        framework, device, old = self._framework, self._weight._device, self._parameters.get(name)
        if (
            old is not None
            and 0 in old.shape
            and (framework.dtype(old), framework.device(old)) == (dtype, device)
        ):
            return old
        return framework.parameter(framework.empty((0,), dtype, device))

    @contextmanager
    def _converting(self, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        was_meta = self._has_meta_bias()
        with super()._converting(convert):
            yield
        if was_meta or self._has_meta_bias():
            self._floats["bias"].written.clear()
            self._parameters["bias"].detach().fill_(nan)

    def _convert_weight(self, device: Device, dtype: str) -> None:
        weight, stage = self._weight, self._stage
        if (device, dtype) == (weight._device, self._input_dtype):
            return
        platforms = {device.platform, weight._device.platform}
        forced = stage.spec.forced if len(platforms - {"meta"}) < 2 else None
        stage.spec = spec = stage.spec._replace(dtype=dtype, forced=forced)
        untouched = spec.config and not (stage.loaded or stage.pieces or stage.input_scales)
        if untouched or "meta" in platforms:
            self._empty(spec, stage.act_order, device)
        elif spec.config:
            weight._move(device)
        else:
            self._weight = build_weight(
                spec, {"weight": self._framework.copy(weight.state_dict()["weight"], device, dtype)}
            )


def new_stage(spec: WeightSpec, shard: Shard, act_order: bool, scale_dtype: str | None) -> PendingWeight:
    if act_order:
        check_act_order(spec.config, "act_order")
    spec = spec._replace(scale_layout=shard.scale_layout(spec.config, act_order))
    return PendingWeight(spec, shard, act_order, scale_dtype or spec.dtype, fixed=scale_dtype is not None)
