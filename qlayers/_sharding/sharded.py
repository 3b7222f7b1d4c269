"""A rank's share of a weight, from empty memory through loads and reloads to its pickle."""

from functools import partial
from math import isnan
from threading import Lock
from typing import Any

from qlayers._config.config import QuantConfig, get_config, with_scale_of
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device, Framework, Tensor, check_shape, check_tensor, item
from qlayers._sharding.cutting import Source, check_float_weight, crop_floats
from qlayers._sharding.pending import Key, PendingWeight
from qlayers._sharding.shard import Part, Shard, Window
from qlayers._weight.spec import State, WeightSpec, check_act_order
from qlayers._weight.weight import blank_weight, opened_weight
from shared_kernels.formats import FLOAT_DTYPES

PICKLE_VERSION = 2  # It also covers the attributes of the layer around the weight.


class ShardedWeight:
    """One matrix, or one of each local expert. Experts are counted by their place on the rank.

    Codes and scales wait in `stage` until their matrix is whole. Floats are written as they come. They
    begin as NaN, which tells whether a part was filled in some other way.
    """

    def __init__(
        self,
        spec: WeightSpec,
        shard: Shard,
        device: Device,
        scale_dtype: str | None,
        act_order: bool = False,
        weight: Any = None,
    ) -> None:
        """A `weight` that is given takes the place of a blank one."""
        self.framework, self.shard, self.asked_scale_dtype = spec.framework, shard, scale_dtype
        self.experts, self._commit_lock = range(max(spec.experts, 1)), Lock()
        self.empty(spec, device, act_order, weight=weight)

    @property
    def spec(self) -> WeightSpec:
        return self.stage.spec

    def new_stage(
        self, spec: WeightSpec, act_order: bool = False, scale_dtype: str | None = None
    ) -> PendingWeight:
        if act_order:
            check_act_order(spec.config, "act_order")
        spec = spec._replace(scale_layout=self.shard.scale_layout(spec.config, act_order))
        fixed = self.asked_scale_dtype or scale_dtype
        return PendingWeight(spec, self.shard, act_order, fixed or spec.dtype, fixed is not None)

    def check_served(
        self, config: QuantConfig | None, device: Device, scale_dtype: str | None = None
    ) -> None:
        stage = self.new_stage(self.spec._replace(config=config), scale_dtype=scale_dtype)
        stage.spec.engine(device, stage.scale_dtype)

    def empty(
        self,
        spec: WeightSpec,
        device: Device,
        act_order: bool,
        scale_dtype: str | None = None,
        weight: Any = None,
    ) -> None:
        """Forgets all that was loaded."""
        stage = self.new_stage(spec, act_order, scale_dtype)
        self.weight: Any = weight or blank_weight(stage.spec, device, stage.scale_dtype, act_order)
        self.stage = stage
        self.written: set[tuple[str, Key]] = set()  # the float parts that are known to hold values

    def expect(
        self, config: QuantConfig | None, device: Device, scale_dtype: str | None, act_order: bool = False
    ) -> None:
        """Makes ready for a whole load in this form, in the same memory if that can hold it exactly."""
        stage, held = self.stage, with_scale_of(self.spec.config, config)
        fits = scale_dtype in (None, stage.scale_dtype) or (stage.fixed and stage.scale_dtype == "float32")
        if not fits or (held, self.weight._device, stage.act_order) != (config, device, act_order):
            self.empty(self.spec._replace(config=config), device, act_order, scale_dtype)
        self.stage.pieces.clear()
        self.stage.fixed |= scale_dtype is not None

    def load(self, name: str, source: Source, expert: int, bias: Tensor | None) -> None:
        """`bias` is the layer's parameter, here and in `missing`."""
        if name == "bias":
            self._write_floats(name, self._own_bias(bias, expert), source, expert)
        elif self.spec.config is None:
            with self.weight._editing(expert) as floats:
                self._write_floats(name, floats, source, expert)
        else:
            self.stage.add(name, source, self.weight._device, expert)
            if self.stage.is_full(expert):
                self._commit(expert)
            if scale := self.stage.input_scale(expert):
                self.weight._set_input_scale(scale, expert)

    def missing(self, bias: Tensor | None) -> list[tuple[str, Key]]:
        """Each name and part that must still come."""
        absent, is_float = [], self.spec.config is None
        with self._commit_lock:
            for expert in self.experts:
                absent += self._unfilled("weight", expert, None) if is_float else self.stage.missing(expert)
                absent += [] if bias is None else self._unfilled("bias", expert, bias)
        return absent

    def commit(self) -> None:
        """Reloaded parts take effect beside those that stay. Reads call this, so threads may meet here."""
        with self._commit_lock:
            for expert in sorted({expert for expert, _ in self.stage.pieces}):
                if not self.stage.missing(expert):
                    self._commit(expert)

    def forget(self, expert: int) -> None:
        """Empties a place, so that another expert can take it."""
        stage, parts = self.stage, self.stage.parts(expert)
        stage.loaded.discard(expert)
        for key in parts:
            stage.pieces.pop(key, None)
            stage.input_scales.pop(key, None)
        self.written -= {(name, key) for name in ("weight", "bias") for key in parts}
        self.weight._forget(expert)

    def check_state(self, state: State, prefix: str) -> None:
        for name, tensor in state.items():
            if isinstance(tensor, self.framework.tensor_type):
                check_has_values(self.framework, tensor, prefix + name)
        self.weight._check(state, prefix)
        if "weight_scale" in state:
            self.stage.exact(to_array(self.framework, state["weight_scale"]), prefix + "weight_scale")

    def take_state(self, state: State) -> None:
        """Loads, in place, a state that has passed `check_state`."""
        if "weight_scale" in state:
            scales = self.stage.exact(to_array(self.framework, state["weight_scale"]), "weight_scale")
            state = {**state, "weight_scale": to_tensor(self.framework, scales, Device("cpu"))}
        self.weight._load(state)
        self._settle(self.experts)

    def convert(self, device: Device, dtype: str) -> None:
        """A cast changes biases and unquantized weights. Codes and scales keep their dtypes."""
        stage, platforms = self.stage, {device.platform, self.weight._device.platform}
        spec = self.spec._replace(
            dtype=dtype, forced=self.spec.forced if len(platforms - {"meta"}) < 2 else None
        )
        untouched = spec.config and not (stage.loaded or stage.pieces or stage.input_scales or self.written)
        if untouched or "meta" in platforms:
            self.empty(spec, device, stage.act_order)
            return
        self.weight, stage.spec = self.weight._converted(spec, device), spec
        if not (
            stage.fixed or stage.pieces
        ):  # Until scales have come, they are expected in the layer's dtype.
            stage.scale_dtype = dtype

    def _commit(self, expert: int) -> None:
        weight = self.weight
        weight._overwrite(self.stage.state(weight._device, partial(weight._read, expert), expert), expert)
        self.stage.settle(expert, weight._scale_dtype)

    def _settle(self, experts: Any) -> None:
        """Records that the weight holds all the tensors of these experts."""
        stage, held = self.stage, self.weight._tensors.get("input_scale")
        for expert in experts if self.spec.config else ():
            stage.settle(expert, self.weight._scale_dtype)
        for expert, scale in enumerate(() if held is None else to_array(self.framework, held).flat):
            stage.input_scales |= dict.fromkeys(() if isnan(scale) else stage.parts(expert), float(scale))

    def _own_bias(self, bias: Tensor, expert: int) -> Tensor:
        return item(self.framework, bias.detach(), expert) if self.spec.experts else bias.detach()

    def _rows(self, floats: Tensor, index: int) -> tuple[slice, ...]:
        rows = self.shard.local(index)
        return (slice(None), rows) if floats.ndim == 2 and self.framework.transposed else (rows,)

    def _write_floats(self, name: str, target: Tensor, source: Source, expert: int) -> None:
        framework, top = self.framework, source.window.rows.start
        if name == "bias":
            check_tensor(framework, source.tensor, source.label, FLOAT_DTYPES)
            check_shape(source.tensor, source.label, [len(source.window.rows)])
        else:
            check_float_weight(framework, source)
        for index, rows in source.rows.items():
            if name == "bias":
                piece = source.tensor.detach()[rows.start - top : rows.stop - top]
            else:
                piece = crop_floats(framework, source, Window(rows, self.shard.columns))
            piece = framework.copy(piece, framework.device(target), framework.dtype(target))
            with framework.ops.scope(target):
                target[self._rows(target, index)] = piece
            self.written.add((name, (expert, index)))

    def _unfilled(self, name: str, expert: int, bias: Tensor | None) -> list[tuple[str, Key]]:
        """The float parts that no loader wrote, and that still hold NaN."""
        framework, unknown = self.framework, [(name, key) for key in self.stage.parts(expert)]
        if self.written.issuperset(unknown):
            return []
        if framework.device(self.weight._tensors["weight"] if bias is None else bias).platform != "meta":
            floats = self.weight._read(expert)[name] if bias is None else self._own_bias(bias, expert)
            parts = (floats[self._rows(floats, index)] for index in range(len(unknown)))
            self.written |= {
                one for one, part in zip(unknown, parts, strict=True) if framework.all_finite(part)
            }
        return [one for one in unknown if one not in self.written]

    def __reduce__(self) -> tuple[Any, ...]:
        stage, (parts, k, columns) = self.stage, self.shard
        progress = {name: value for name, value in vars(stage).items() if name not in ("spec", "shard")}
        settings = stage.spec.config and stage.spec.config.to_dict(), stage.spec.dtype, self.asked_scale_dtype
        shard = [tuple(part) for part in parts], k, columns
        return _unpickle, (PICKLE_VERSION, self.weight, settings, shard, progress, self.written)


def check_has_values(framework: Framework, tensor: Tensor, label: str) -> None:
    if framework.device(tensor).platform == "meta":
        raise ValueError(f"{label} is on the meta device, so it has no values to load")


def _unpickle(version: int, *saved: Any) -> ShardedWeight:
    """Pickles name this function, so it stays here."""
    if version > PICKLE_VERSION:
        raise ValueError(f"this layer was saved in format {version} by a newer qlayers; upgrade to open it")
    if version == 1:
        return _experts_of_format_1(*saved)
    weight, (config, dtype, scale_dtype), (parts, k, columns), progress, written = saved
    spec, shard = (
        weight._spec._replace(config=get_config(config), dtype=dtype, invariant=False),
        Shard(tuple(map(Part._make, parts)), k, columns),
    )
    sharded = ShardedWeight(spec, shard, weight._device, scale_dtype, weight._act_order, weight)
    vars(sharded.stage).update(progress)
    sharded.written = written
    return sharded


def linear_of_format_1(state: dict[str, Any]) -> ShardedWeight:
    """Takes a parallel layer's weight, and the progress of its load, out of the layer's attributes."""
    old, floats = state.pop("_stage"), state.pop("_floats")
    settings = old.recipe.config, old.recipe.dtype, state.pop("_asked_scale_dtype")
    progress = {"scale_dtype": old.scale_dtype, "fixed": old.fixed, "loaded": {0} if old.loaded else set()}
    for name in "pieces", "input_scales":
        progress[name] = {(0, index): value for index, value in getattr(old, name).items()}
    written = {(name, (0, index)) for name, parts in floats.items() for index in parts.written}
    return _unpickle(2, state["_weight"], settings, state.pop("_shard"), progress, written)


def _experts_of_format_1(framework: Framework, settings: Any, shard: Any, *saved: Any) -> ShardedWeight:
    (config, dtype, forced), (octets, loaded, scale_dtype) = settings, saved
    state = {name: framework.reinterpret(*pair) for name, pair in octets.items()}
    shard, config = Shard(tuple(map(Part._make, shard[0])), *shard[1:]), get_config(config)
    stack = "moe", len(state["weight"]), len(shard.parts) == 2, "bias" in state
    spec = WeightSpec(
        framework, config, shard.n, len(shard.columns), dtype, forced, shard.scale_layout(config), *stack
    )
    sharded = _unpickle(2, opened_weight(spec, state), (config, dtype, scale_dtype), shard, {}, set())
    if sharded.weight._device.platform != "meta":
        sharded._settle(loaded)
    return sharded
