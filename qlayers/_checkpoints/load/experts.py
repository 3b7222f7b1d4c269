"""Loads experts, one at a time: into `FusedMoE`s, and into transformers' modules, swapped if quantized."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from qlayers._checkpoints.experts import DOWN, GATE_UP, MIXTRAL_BLOCK, unstack
from qlayers._checkpoints.files.tensors import Tensors
from qlayers._checkpoints.fused import StoredParts, StoredPiece
from qlayers._checkpoints.load.context import HOST, LoadContext, Step, check_finite
from qlayers._checkpoints.stored import FLOATS
from qlayers._config.config import weight_format
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Device, Framework, Module, Tensor
from qlayers._layers.moe.layer import MoEMixin
from qlayers._models.experts import WEIGHTS, Layout, holds_fused_experts, layout_of
from qlayers._models.quantize import Place
from qlayers._sharding.cutting import Source
from qlayers._sharding.shard import Window


def plan_experts(context: LoadContext, modules: list[tuple[Place, Module]]) -> list[Step]:
    """There is none for a float module that the files hold under its own names."""
    tensors, models, homes = context.checkpoint.tensors, context.layer_type._models, defaultdict(list)
    for place, module in modules:
        if isinstance(module, MoEMixin) or holds_fused_experts(models, module):
            homes[module].append(place)
    steps: list[Step] = []
    paths = {module: _stored_path(context, places) for module, places in homes.items()}
    # Tied modules are stored under the name of one.
    as_held = {
        context.identity(_first_matrix(module))
        for module, places in homes.items()
        if not isinstance(module, MoEMixin) and _stored_as_held(tensors, places[0].path, module)
    }
    for module, places in homes.items():
        path = paths[module]
        if isinstance(module, MoEMixin):
            context.replaced.update(f"{place.path}.{name}" for place in places for name in module._registered)
            steps.append(MoELoad(context, path, module, context.device_of(module._registered["w13_weight"])))
        elif places[0].path in context.chosen or context.identity(_first_matrix(module)) not in as_held:
            steps.append(ForeignExpertsLoad(context, path, module, places))
    return steps


def _first_matrix(module: Module) -> Tensor:
    return next(iter(module.parameters()))


def _stored_as_held(tensors: Tensors, path: str, module: Module) -> bool:
    """Whether the files have a float module's tensors under its own names, not quantized or turned."""
    state = module.state_dict()
    stored = {name: entry for name in state if (entry := tensors.entries.get(f"{path}.{name}"))}
    for name in stored.keys() & WEIGHTS:
        count, rows, columns = state[name].shape
        if stored[name].dtype not in FLOATS or (
            rows != columns and stored[name].shape == (count, columns, rows)
        ):
            return False
    return bool(stored) and f"{path}.{WEIGHTS[0]}_blocks" not in tensors


def _stored_path(context: LoadContext, places: list[Place]) -> str:
    """Where the files have Mixtral's name for the block, its other tensors get the model's."""
    entries = context.checkpoint.tensors.entries
    for place in places:
        if any(name.startswith(f"{place.path}.") for name in entries):
            return place.path
        block = place.path.removesuffix(place.name)
        if f".{block}".endswith(".mlp."):
            stored = f"{block.removesuffix('mlp.')}{MIXTRAL_BLOCK}."
            names = [name.removeprefix(stored) for name in entries if name.startswith(stored)]
            for name in names:
                if not name.startswith(f"{place.name}.") and block + name not in entries:
                    entries[block + name] = entries.pop(stored + name)
            if names:
                return stored + place.name
    return places[0].path


class MoELoad:
    """A layer takes the scheme of quantized files. Float files are quantized to its own, if it has one."""

    def __init__(self, context: LoadContext, path: str, layer: MoEMixin, device: Device) -> None:
        self._layer, tensors = layer, context.checkpoint.tensors
        experts = layer._local_experts()
        self._experts = dict(enumerate(experts))
        unstack(tensors, path, like_gpt_oss=layer.activation == "swigluoai")
        self.loads = [_ProjectionLoad(context, path, layer, stem, experts, device) for stem in layer._sharded]
        # What is left over is refused, unless it is another rank's.
        context.linears.add(path)
        elsewhere = set(map(str, set(range(layer.num_experts)) - set(experts)))
        for name in (name for name in tensors.entries if name.startswith(f"{path}.")):
            expert = name.removeprefix(f"{path}.").partition(".")[0]
            if expert in elsewhere:
                tensors.used.add(name)
            elif expert.isdigit():
                context.linears.add(name.rpartition(".")[0])

    def apply(self) -> None:
        for load in self.loads:
            load.apply()
        self._layer._loaded_experts = self._experts
        self._layer._check_whole()
        self._layer._commit()


class _ProjectionLoad:
    def __init__(
        self, context: LoadContext, path: str, layer: MoEMixin, stem: str, experts: list[int], device: Device
    ) -> None:
        self._layer, self._stem, projection = layer, stem, layer._sharded[stem]
        self._context, self._path, self._projection, self._experts = context, path, projection, experts
        self._device, self._config = device, projection.spec.config
        self._scale_dtype: str | None = None
        self.quantized = self.parts(experts[0]).quantized
        if self.quantized:
            self._dry_run()
        projection.check_served(self._config, device, self._scale_dtype)
        for expert in experts:
            list(self._floats(expert, check=True))

    def apply(self) -> None:
        projection, framework = self._projection, self._context.framework
        self._layer._expect(self._stem, self._config, self._device, self._scale_dtype)
        for place, expert in enumerate(self._experts):
            for name, array, part, window in (*self._codes(expert), *self._floats(expert)):
                source = Source(_on_host(framework, array), name, window, projection.shard.locate(part)[1])
                self._layer._receive(self._stem, name, source, place)

    def parts(self, expert: int) -> StoredParts:
        shard = self._projection.shard
        ways = [
            [f"{self._path}.{expert}.{name}" for name in way]
            for way in (GATE_UP if shard.parts[1:] else DOWN)
        ]
        return StoredParts(self._context.checkpoint, shard, ways)

    def _dry_run(self) -> None:
        """Finds the one scheme, and the dtype of scales, that hold every expert."""
        first, dtypes, has_zeros = None, set(), False
        for piece in (piece for expert in self._experts for piece in self._pieces(expert)):
            stored, plain = piece.stored, piece.plain
            first = first or piece
            if plain.g_idx is not None:
                raise stored.refusal("has act-order (g_idx), which experts cannot have")
            if not plain.with_zero_points().can_fuse_with(first.plain.with_zero_points()):
                problem = f"differs from {first.stored.path} in its scheme, and a layer's experts share one"
                raise stored.refusal(problem)
            assert plain.tensors.scales is not None
            stage = self._projection.new_stage(self._projection.spec._replace(config=plain.config))
            label = f"{stored.tensors.listing}: a scale of {stored.path}"
            dtypes.add(stage.exact(plain.tensors.scales, label).dtype.name)
            has_zeros |= plain.tensors.zeros is not None
        assert first
        self._config = (first.plain.with_zero_points() if has_zeros else first.plain).config
        if self._config._scheme.is_affine:
            self._scale_dtype = dtypes.pop() if len(dtypes) == 1 else "float32"

    def _pieces(self, expert: int) -> list[StoredPiece]:
        return self.parts(expert).pieces(self._path, self._projection.stage) if self.quantized else []

    def _codes(self, expert: int) -> Iterator[tuple[str, np.ndarray, int | None, Window]]:
        for part, _, window, plain in self._pieces(expert):
            assert self._config
            for name, array in (
                (plain if self._config.symmetric else plain.with_zero_points()).by_name().items()
            ):
                yield name, array, part, window

    def _floats(self, expert: int, check: bool = False) -> Iterator[tuple[str, np.ndarray, int, Window]]:
        """The weights, unless they are quantized, and the biases."""
        parts, shard = self.parts(expert), self._projection.shard
        format = weight_format(self._config, "float32") if self._config else None
        for index, whole in enumerate(parts.wholes):
            if not self.quantized:
                if whole.marker():
                    raise whole.refusal(f"is quantized, but other experts of {self._path} are not")
                region = parts.floats(index, window := shard.float_window(index, format))
                values = region.read()
                if check:
                    check_finite(region.tensors, region.name, values, self._projection.stage)
                transposed = parts.transposed != self._context.framework.transposed
                yield "weight", values.T if transposed else values, index, window
            if self._projection.spec.has_bias:
                yield "bias", parts.bias(index), index, shard.window(index, None)


class ForeignExpertsLoad:
    """Quantized files swap transformers' module for a layer. Float ones are written into its tensors."""

    def __init__(self, context: LoadContext, path: str, module: Module, places: list[Place]) -> None:
        layout = layout_of(context.framework, context.layer_type._models, module)
        if isinstance(layout, str) or context.experts_type is None:
            problem = f"is not stored under the model's own names, and cannot be converted: {layout}"
            raise context.checkpoint.tensors.error(path, problem)
        self._context, self._module, self._places = context, module, places
        self._layout: Layout = layout
        self._device = context.device_of(module.gate_up_proj)
        options = layout.options(module)
        options.update(quant_config=context.chosen.get(places[0].path), method=context.method)
        self._layer: Module = context.experts_type(**options, device=Device("meta"), prefix=places[0].path)
        self._load = MoELoad(context, path, self._layer, self._device)
        context.replaced.update(f"{place.path}.{name}" for place in places for name in layout.names)

    def apply(self) -> None:
        if not (self._layer.quant_config or any(load.quantized for load in self._load.loads)):
            self._write_floats()
            return
        self._load.apply()
        self._layer.training = self._module.training
        for place in self._places:
            self._context.layer_type._models.replace(place.parent, place.name, self._layer)

    def _write_floats(self) -> None:
        context, framework, module = self._context, self._context.framework, self._module
        for name in self._layout.names:
            if context.lazy.lacks_memory(old := getattr(module, name)):
                memory = framework.empty(tuple(old.shape), framework.dtype(old), self._device)
                module._parameters[name] = context.lazy.materialize(old, memory)
        for name, shard_id, target in self._layout.parts(module):
            for expert in range(self._layout.num_experts):
                parts, index = self._load.loads[shard_id == "w2"].parts(expert), int(shard_id == "w3")
                if name.endswith("bias"):
                    values = parts.bias(index)
                else:
                    values = parts.floats(index, Window(*map(range, target.shape[1:]))).read()
                framework.assign(
                    target[expert], _on_host(framework, values.T if parts.transposed else values)
                )


def _on_host(framework: Framework, array: np.ndarray) -> Tensor:
    return to_tensor(framework, array.astype(np.float32) if array.dtype == np.float64 else array, HOST)
