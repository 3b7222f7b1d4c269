"""w13 or w2 of a rank's experts: how it is loaded, reloaded, moved and pickled."""

from dataclasses import replace
from functools import partial
from math import isnan, nan
from typing import Any

from qlayers._config.config import QuantConfig, with_scale_of
from qlayers._engines.engine import ExpertWeights
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device, Tensor, check_shape, check_tensor, filled
from qlayers._packing.fields import check_scales
from qlayers._sharding.cutting import Source
from qlayers._sharding.floats import FloatParts
from qlayers._sharding.pending import PendingWeight
from qlayers._sharding.pending_floats import PendingFloats
from qlayers._sharding.shard import Shard
from qlayers._weight.spec import State, WeightSpec
from qlayers._weight.stack import Stack, engine_for
from qlayers._weight.stamp import STAMP, check_stamp, stamp_tensor, stamp_text
from shared_kernels.formats import FLOAT_DTYPES, TensorSpec


class Projection:
    """Experts are counted by their place on this rank. Each is pending until it is whole."""

    def __init__(
        self,
        spec: WeightSpec,
        shard: Shard,
        count: int,
        device: Device,
        has_bias: bool,
        scale_dtype: str | None = None,
    ) -> None:
        self.framework, self.shard, self.count = spec.framework, shard, count
        self.gated, self.has_bias, self.asked_scale_dtype = len(shard.parts) == 2, has_bias, scale_dtype
        self.empty(spec, device)

    @property
    def spec(self) -> WeightSpec:
        return self.stack.spec

    @property
    def device(self) -> Device:
        return self.stack.device

    @property
    def parameters(self) -> dict[str, Tensor]:
        return self.stack.parameters | self._extra_tensors

    def weights(self, dtype: str, with_bias: bool = True) -> ExpertWeights:
        bias, scale = (
            self._extra_tensors.get("bias") if with_bias else None,
            self._extra_tensors.get("input_scale"),
        )
        if bias is not None and dtype != self.spec.dtype:
            bias = self.framework.copy(bias, dtype=dtype)
        scale = None if scale is None else self.framework.reshape(scale, (self.count,))
        return ExpertWeights(self.stack.engine, self.stack.resident, bias, scale)

    def new_stage(self, config: QuantConfig | None) -> PendingWeight:
        return self._stage(self.spec._replace(config=config), self.asked_scale_dtype)

    def check_served(
        self, config: QuantConfig | None, device: Device, scale_dtype: str | None = None
    ) -> None:
        stage = self.new_stage(config)
        engine_for(stage.spec, self.gated, device, scale_dtype or stage.scale_dtype)

    def expect(self, config: QuantConfig | None, device: Device, scale_dtype: str | None) -> None:
        """Makes ready for all experts to come in this form, in the same memory if that can hold them."""
        own, stage = self.spec.config, self.stages[0]
        config = with_scale_of(config, own)
        fits = scale_dtype in (None, stage.scale_dtype) or (stage.fixed and stage.scale_dtype == "float32")
        if not fits or (own, self.device) != (config, device):
            self.empty(self.spec._replace(config=config), device, scale_dtype)
        for stage in self.stages:
            stage.pieces, stage.fixed = {}, stage.fixed or scale_dtype is not None

    def empty(self, spec: WeightSpec, device: Device, scale_dtype: str | None = None) -> None:
        """Forgets all that was loaded."""
        stage = self._stage(spec, self.asked_scale_dtype or scale_dtype)
        self.stack = Stack(stage.spec, self.count, self.gated, device, stage.scale_dtype)
        self.stages = [replace(stage, pieces={}, input_scales={}) for _ in range(self.count)]
        self._biases = [FloatParts(self.framework, self.shard) for _ in range(self.count)]
        self._extra_tensors = {
            name: self.framework.parameter(filled(self.framework, shape, nan, dtype, device))
            for name, (shape, dtype) in self._specs().items()
            if name not in self.stack.specs
        }

    def load(self, name: str, source: Source, expert: int) -> None:
        if name == "bias":
            self._biases[expert].write(self._extra_tensors[name].detach()[expert], source)
            return
        stage = self.stages[expert]
        stage.add(name, source, self.device)
        if (scale := stage.input_scale) is not None:
            self._extra_tensors["input_scale"].detach()[expert] = scale
        if stage.is_full:
            self._commit(expert, source.label)

    def forget(self, expert: int) -> None:
        self.stages[expert] = replace(self.stages[expert], loaded=False, pieces={}, input_scales={})
        self._biases[expert].written.clear()
        for tensor in self._extra_tensors.values():
            with self.framework.ops.scope(tensor):
                tensor.detach()[expert] = nan

    def missing(self, expert: int) -> list[tuple[str, int]]:
        """Each name and part that must still come."""
        absent, bias = self.stages[expert].missing(), self._extra_tensors.get("bias")
        if bias is not None:
            own = bias if self.device.platform == "meta" else bias.detach()[expert]  # Paddle cannot index it
            absent += [("bias", index) for index in self._biases[expert].missing(own)]
        return absent

    def is_whole(self) -> bool:
        return not any(stage.pieces or self.missing(expert) for expert, stage in enumerate(self.stages))

    def commit(self, label: str) -> None:
        """Experts of which one part was reloaded keep the other."""
        for expert, stage in enumerate(self.stages):
            if stage.pieces:
                self._commit(expert, label)

    def read(self, expert: int) -> dict[str, Tensor]:
        """As a linear layer's state."""
        return self.stack.read(expert) | {name: t.detach()[expert] for name, t in self._extra_tensors.items()}

    def state(self) -> dict[str, Tensor]:
        state = self.stack.state(self.loaded()) | {
            name: t.detach() for name, t in self._extra_tensors.items()
        }
        return state | {STAMP: stamp_tensor(self.framework, self._stamp())} if self.spec.config else state

    def check_state(self, state: State, prefix: str) -> None:
        framework, specs = self.framework, self._specs()
        if STAMP in state:
            check_stamp(framework, state[STAMP], self._stamp(), prefix)
        if state.keys() - {STAMP} != specs.keys():
            needs, given = ([prefix + name for name in names] for names in (specs, state))
            raise ValueError(f"these experts load from {needs} together, got {given}")
        for name, (shape, dtype) in specs.items():
            tensor, label = state[name], prefix + name
            check_tensor(framework, tensor, label, FLOAT_DTYPES if dtype in FLOAT_DTYPES else [dtype])
            check_shape(tensor, label, shape)
            if framework.device(tensor).platform == "meta":
                raise ValueError(f"{label} is on the meta device, so it has no values to load")
            if "scale" in name:
                check_scales(scales := to_array(framework, tensor), label)
                if name == "weight_scale":
                    self.stages[0].exact(scales, label)
                if name == "input_scale" and scales.min() <= 0:
                    raise ValueError(f"{label} must be positive, got {scales.min()}")

    def take_state(self, state: State, experts: list[int] | None = None) -> None:
        """In place, from a state that has passed `check_state`."""
        for name, tensor in self._extra_tensors.items():
            self.framework.assign(tensor, state[name])
        for expert in range(self.count) if experts is None else experts:
            tensors = {
                name: self.framework.copy(state[name][expert], self.device) for name in self.stack.specs
            }
            self._write(expert, tensors, "weight_scale")
        if "input_scale" in self._extra_tensors:
            for stage, (scale,) in zip(self.stages, self._extra_tensors["input_scale"].tolist(), strict=True):
                stage.input_scales = dict.fromkeys(
                    () if isnan(scale) else range(len(self.shard.parts)), scale
                )

    def convert(self, device: Device, dtype: str) -> None:
        """A cast changes the bias and unquantized weights. Codes and scales keep their dtypes."""
        old, framework = self.stack, self.framework
        platforms = {device.platform, old.device.platform}
        forced = old.spec.forced if len(platforms - {"meta"}) < 2 else None
        spec = old.spec._replace(dtype=dtype, forced=forced)
        if "meta" in platforms:
            self.empty(spec, device)
            return
        # Until integer scales have come, they are expected in the layer's dtype.
        scale_dtype = old.scale_dtype if self.stages[0].fixed else dtype
        if device == old.device and spec.state_specs(scale_dtype) == old.spec.state_specs(old.scale_dtype):
            old.spec = spec
        else:
            stack = Stack(spec, self.count, self.gated, device, scale_dtype)
            for expert in self.loaded():
                stack.write(expert, {name: framework.copy(t, device) for name, t in old.read(expert).items()})
            self.stack = stack
        for stage in self.stages:
            stage.spec, stage.scale_dtype = spec, scale_dtype
        for name, tensor in self._extra_tensors.items():
            wanted = device, self._specs()[name].dtype
            if wanted != (framework.device(tensor), framework.dtype(tensor)):
                self._extra_tensors[name] = framework.parameter(framework.copy(tensor, *wanted))

    def _stage(self, spec: WeightSpec, scale_dtype: str | None) -> PendingWeight:
        spec, kind = (
            spec._replace(scale_layout=self.shard.scale_layout(spec.config)),
            PendingWeight if spec.config else PendingFloats,
        )
        return kind(spec, self.shard, False, scale_dtype or spec.dtype, fixed=scale_dtype is not None)

    def _commit(self, expert: int, label: str) -> None:
        self._write(expert, self.stages[expert].state(self.device, partial(self.stack.read, expert)), label)

    def _write(self, expert: int, state: dict[str, Tensor], label: str) -> None:
        """The first expert that comes settles the dtype of integer schemes' scales for all."""
        framework, stage, scales = self.framework, self.stages[expert], state.get("weight_scale")
        if not stage.fixed:
            dtype = self.stack.scale_dtype if scales is None else framework.dtype(scales)
            if self.spec.state_specs(dtype) != self.spec.state_specs(self.stack.scale_dtype):
                self.stack = Stack(self.spec, self.count, self.gated, self.device, dtype)
            for other in self.stages:
                other.fixed, other.scale_dtype = True, self.stack.scale_dtype
        for name, (_, dtype) in self.stack.specs.items():
            if name != "weight" and framework.dtype(state[name]) != dtype:
                exact = stage.exact(to_array(framework, state[name]), label).astype(dtype)
                state[name] = to_tensor(framework, exact, self.device)
        self.stack.write(expert, state)
        stage.settle(self.stack.scale_dtype)

    def loaded(self) -> list[int]:
        return [expert for expert, stage in enumerate(self.stages) if stage.loaded]

    def _specs(self) -> dict[str, TensorSpec]:
        """Those of a linear layer, with the experts on a leading axis."""
        specs = self.spec.state_specs(self.stack.scale_dtype)
        if self.has_bias:
            specs["bias"] = TensorSpec((self.shard.n,), self.spec.dtype)
        return {name: TensorSpec((self.count, *shape), dtype) for name, (shape, dtype) in specs.items()}

    def _stamp(self) -> str:
        spec, dtype = self.spec, self.stack.scale_dtype
        return (
            stamp_text(spec.format(dtype), spec.state_specs(dtype), spec.offset) if spec.config else "floats"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        from qlayers._layers.moe.pickling import reduced  # it is built on this module

        return reduced(self)
