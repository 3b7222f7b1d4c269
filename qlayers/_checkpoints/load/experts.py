"""Loads experts, one at a time: into `FusedMoE`s, and into transformers' modules, swapped if quantized."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from qlayers._checkpoints.formats.expert_origins import (
    MIXTRAL_BLOCK,
    Apart,
    ExpertOrigins,
    Stacked,
    is_stacked,
)
from qlayers._checkpoints.formats.origins import Piece
from qlayers._checkpoints.load.context import LoadContext, Step
from qlayers._checkpoints.load.finite import check_finite
from qlayers._config.config import weight_format
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Device, Module
from qlayers._layers.moe.layer import MoEMixin
from qlayers._layers.moe.projection import Projection
from qlayers._models.experts import WEIGHTS, Layout, holds_fused_experts, layout_of
from qlayers._models.quantize import Place
from qlayers._sharding.cutting import Source
from qlayers._sharding.shard import Window

_HOST = Device("cpu")


def plan_experts(job: LoadContext, modules: list[tuple[Place, Module]]) -> list[Step]:
    """There is none for a float module that the files hold under its own names."""
    tensors, models, homes = job.checkpoint.tensors, job.layer_type._models, defaultdict(list)
    for place, module in modules:
        if isinstance(module, MoEMixin) or holds_fused_experts(models, module):
            homes[module].append(place)
    steps: list[Step] = []
    for module, places in homes.items():
        path = _stored_path(job, places)
        if isinstance(module, MoEMixin):
            job.replaced.update(f"{place.path}.{name}" for place in places for name in module._registered)
            steps.append(ExpertFill(job, path, module, job.device_of(module._registered["w13_weight"])))
        elif not any(f"{places[0].path}.{name}" in tensors for name in module.state_dict()) or (
            f"{path}.{WEIGHTS[0]}_blocks" in tensors
        ):
            steps.append(ForeignFill(job, path, module, places))
    return steps


def _stored_path(job: LoadContext, places: list[Place]) -> str:
    """Where the files have Mixtral's name for the block, its other tensors get the model's."""
    entries = job.checkpoint.tensors.entries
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


class ExpertFill:
    """A layer takes the scheme of quantized files. Float files are quantized to its own, if it has one."""

    def __init__(self, job: LoadContext, path: str, layer: MoEMixin, device: Device) -> None:
        self._layer, self._device, tensors = layer, device, job.checkpoint.tensors
        experts, self.fills = layer._local_experts(), []
        self._tenants = dict(enumerate(experts))
        for projection in layer._projections.values():
            origins: ExpertOrigins = Apart(job.checkpoint, path, projection.shard)
            if is_stacked(tensors, path):
                like_gpt_oss = layer.activation == "swigluoai"
                origins = Stacked(tensors, path, projection.shard, layer.num_experts, like_gpt_oss)
            self.fills.append(_ProjectionFill(job, origins, projection, experts, device))
            job.used |= origins.taken
        # What is left over is refused, unless it is another rank's.
        job.linears.add(path)
        elsewhere = set(map(str, set(range(layer.num_experts)) - set(experts)))
        for name in (name for name in tensors.entries if name.startswith(f"{path}.")):
            expert = name.removeprefix(f"{path}.").partition(".")[0]
            if expert in elsewhere:
                job.used.add(name)
            elif expert.isdigit():
                job.linears.add(name.rpartition(".")[0])

    def apply(self) -> None:
        try:
            for fill in self.fills:
                fill.apply()
            self._layer._tenants = self._tenants
        finally:
            self._layer._pending = True
            self._layer._register()
        self._layer._commit()


class _ProjectionFill:
    def __init__(
        self,
        job: LoadContext,
        origins: ExpertOrigins,
        projection: Projection,
        experts: list[int],
        device: Device,
    ) -> None:
        self._job, self.origins, self._projection, self._experts = job, origins, projection, experts
        self._device, self._config = device, projection.spec.config
        self._scale_dtype: str | None = None
        self.quantized, self._parts = origins.is_quantized(experts[0]), range(len(projection.shard.parts))
        if self.quantized:
            self._rehearse()
        projection.check_served(self._config, device, self._scale_dtype)
        for expert in experts:
            for index in () if self.quantized else self._parts:
                name, values = origins.floats(expert, index, self._float_window(index))
                check_finite(job.checkpoint.tensors, name, values, projection.stages[0])
            list(self._biases(expert))

    def apply(self) -> None:
        projection, framework = self._projection, self._job.framework
        projection.expect(self._config, self._device, self._scale_dtype)
        for place, expert in enumerate(self._experts):
            weights = self._codes(expert) if self.quantized else self._floats(expert)
            for name, array, part, window in (*weights, *self._biases(expert)):
                tensor = to_tensor(framework, array.astype(_held(array), copy=False), _HOST)
                projection.load(name, Source(tensor, name, window, projection.shard.locate(part)[1]), place)

    def _rehearse(self) -> None:
        """Finds the one scheme, and the dtype of scales, that hold every expert."""
        first, dtypes, has_zeros = None, set(), False
        for piece in (piece for expert in self._experts for piece in self._pieces(expert)):
            stored, plain = piece.stored, piece.plain
            first = first or piece
            if not plain.with_zero_points().can_fuse_with(first.plain.with_zero_points()):
                problem = f"differs from {first.stored.path} in its scheme, and a layer's experts share one"
                raise stored.error(str(stored.mark()), problem)
            assert plain.tensors.scales is not None
            stage = self._projection.new_stage(plain.config)
            label = f"{stored.tensors.listing}: a scale of {stored.path}"
            dtypes.add(stage.exact(plain.tensors.scales, label).dtype.name)
            has_zeros |= plain.tensors.zeros is not None
        assert first
        self._config = (first.plain.with_zero_points() if has_zeros else first.plain).config
        if self._config._scheme.is_affine:
            self._scale_dtype = dtypes.pop() if len(dtypes) == 1 else "float32"

    def _pieces(self, expert: int) -> list[Piece]:
        return [piece.for_stage(self._projection.stages[0]) for piece in self.origins.pieces(expert)]

    def _codes(self, expert: int) -> Iterator[tuple[str, np.ndarray, int | None, Window]]:
        assert self._config
        for piece in self._pieces(expert):
            plain = piece.plain if self._config.symmetric else piece.plain.with_zero_points()
            for name, array in plain.by_name(self._projection.spec).items():
                yield name, array, piece.part, piece.window

    def _floats(self, expert: int) -> Iterator[tuple[str, np.ndarray, int, Window]]:
        for index in self._parts:
            values = self.origins.floats(expert, index, window := self._float_window(index)).values
            yield "weight", values.T if self._job.framework.transposed else values, index, window

    def _biases(self, expert: int) -> Iterator[tuple[str, np.ndarray, int, Window]]:
        for index in self._parts if self._projection.has_bias else ():
            yield "bias", self.origins.bias(expert, index), index, self._projection.shard.window(index, None)

    def _float_window(self, index: int) -> Window:
        format = weight_format(self._config, "float32") if self._config else None
        return self._projection.shard.float_window(index, format)


class ForeignFill:
    """Quantized files swap transformers' module for a layer. Float ones are written into its tensors."""

    def __init__(self, job: LoadContext, path: str, module: Module, places: list[Place]) -> None:
        layout = layout_of(job.framework, job.layer_type._models, module)
        if isinstance(layout, str) or job.experts_type is None:
            problem = f"is not stored under the model's own names, and cannot be converted: {layout}"
            raise job.checkpoint.tensors.error(path, problem)
        self._job, self._module, self._places = job, module, places
        self._layout: Layout = layout
        self._device = job.device_of(module.gate_up_proj)
        options = layout.options(module)
        self._layer: Module = job.experts_type(**options, device=Device("meta"), prefix=places[0].path)
        self._fill = ExpertFill(job, path, self._layer, self._device)
        job.replaced.update(f"{place.path}.{name}" for place in places for name in layout.names)

    def apply(self) -> None:
        if not any(fill.quantized for fill in self._fill.fills):
            self._write_floats()
            return
        self._fill.apply()
        self._layer.training = self._module.training
        for place in self._places:
            self._job.layer_type._models.replace(place.parent, place.name, self._layer)

    def _write_floats(self) -> None:
        job, framework, module = self._job, self._job.framework, self._module
        for name in self._layout.names:
            if job.lazy.lacks_memory(old := getattr(module, name)):
                memory = framework.empty(tuple(old.shape), framework.dtype(old), self._device)
                module._parameters[name] = job.lazy.materialize(old, memory)
        for name, shard_id, target in self._layout.parts(module):
            origins, index = self._fill.fills[shard_id == "w2"].origins, int(shard_id == "w3")
            for expert in range(self._layout.num_experts):
                if name.endswith("bias"):
                    values = origins.bias(expert, index)
                else:
                    values = origins.floats(expert, index, Window(*map(range, target.shape[1:]))).values
                framework.assign(target[expert], to_tensor(framework, values.astype(_held(values)), _HOST))


def _held(array: np.ndarray) -> np.dtype:
    return np.dtype(np.float32) if array.dtype == np.float64 else array.dtype
