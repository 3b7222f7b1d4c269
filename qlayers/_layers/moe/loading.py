"""The parameters of a `FusedMoE`, and their loaders."""

import weakref
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from qlayers._framework.host import loaded_tensor, to_tensor
from qlayers._framework.protocol import Device, Framework, Lazy, Tensor, some_of
from qlayers._layers.moe.placement import integers, logical_experts
from qlayers._layers.moe.projection import Projection
from qlayers._layers.moe.routing import TABLES
from qlayers._sharding.cutting import Source
from qlayers._sharding.shard import Window


class Loader:
    """A parameter's `weight_loader`, with vLLM's arguments. It outlives its parameter, as it knows a name."""

    def __init__(self, layer: "ExpertLoadingMixin", name: str) -> None:
        self._layer, self._name = weakref.proxy(layer), name  # a cycle would keep a dropped model's memory

    def __call__(
        self,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str | None = None,
        shard_id: str | None = None,
        expert_id: int | None = None,
        return_success: bool = False,
    ) -> bool | None:
        """Takes a whole tensor. No `shard_id` means all parts, and no `expert_id` all experts."""
        loader = own if isinstance(own := getattr(param, "weight_loader", None), Loader) else self
        held = loader._layer._load(loader._name, loaded_weight, shard_id, expert_id)
        return held if return_success else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # the copy of a layer makes its own


class ExpertLoadingMixin:
    _framework: ClassVar[Framework]
    _lazy: ClassVar[Lazy]
    _parameters: Any  # the module's own dict, which each framework types differently
    _projections: dict[str, Projection]  # by the start of their parameters' names
    _places: list[int]  # of each physical expert on this rank, or -1
    _expert_map: Tensor | None  # `_places` on the device, unless each expert is in its own place
    _tenants: dict[int, int]  # the logical expert that was loaded into each place, where that is known
    _registered: dict[str, Tensor]
    _pending: bool
    num_experts: int
    log2phy: Tensor | None
    prefix: str

    def process_weights_after_loading(self) -> None:
        """Makes all that was loaded take effect, or raises RuntimeError naming what has not come."""
        if self._pending:
            self._commit()
            self._bring_tables()
            self._pending = False

    def _finish_if_whole(self) -> None:
        """Leaves nothing to the first call, which a graph could not do. A table's owner may yet move it."""
        tables = [table for name in TABLES if (table := getattr(self, name)) is not None]
        if (
            self._pending
            and self._device.platform != "meta"
            and all(self._framework.device(table) == self._device for table in tables)
            and all(projection.is_whole() for projection in self._projections.values())
            and not self._moved()
        ):
            self._bring_tables()
            self._pending = False

    def restore_weights_for_rl_loading(self) -> None:
        """Opens the layer for loading again. Nothing moves, and parts that are not reloaded stay."""
        for projection in self._projections.values():
            for stage in projection.stages:
                stage.drop_unfinished()
        self._pending = True

    @property
    def _owner(self) -> str:
        return self.prefix or type(self).__name__

    @property
    def _device(self) -> Device:
        return self._projections["w13_"].device

    def _local_experts(self) -> list[int]:
        """The logical expert at each place on this rank."""
        table = None if self.log2phy is None else integers(self._framework, self.log2phy, "log2phy")
        owners, places = logical_experts(table, self.num_experts, len(self._places)), np.array(self._places)
        return owners[places >= 0][places[places >= 0].argsort()].tolist()

    def _load(self, name: str, tensor: Tensor, shard_id: str | None, expert_id: int | None) -> bool:
        """Whether this rank holds the expert."""
        framework, label = self._framework, f"{self._owner}.{name}"
        if name not in self._registered:
            raise ValueError(f"{self._owner} has no {name}")
        start, _, item = name.partition("_")
        projection = self._projections[start + "_"]
        # Numbers are refused: one here is likely an expert's, in the wrong place.
        part = shard_id if isinstance(shard_id, str | None) else f"the number {shard_id}"
        height, rows = projection.shard.locate(part, label)
        tensor = loaded_tensor(framework, tensor, label)
        self._check_expert(expert_id, tensor, label)
        self._materialize(framework.device(tensor), label)

        window, experts = Window(range(height), range(projection.shard.k)), self._local_experts()
        try:
            for place, expert in enumerate(experts):
                if expert_id in (None, expert):
                    own = tensor if expert_id is not None else _item(tensor.detach(), expert)
                    where = f"expert {expert}" + (f", shard {part!r}" if part else "")
                    self._move_in(place, expert)
                    projection.load(item, Source(own, f"{label} ({where})", window, rows), place)
                    self._pending = True
        finally:
            self._register()
        return expert_id is None or expert_id in experts

    def _move_in(self, place: int, expert: int) -> None:
        """No part of the expert that had the place before `log2phy` changed may stay."""
        if self._tenants.get(place, expert) != expert:
            for projection in self._projections.values():
                projection.forget(place)
            self._pending = True
        self._tenants[place] = expert

    def _moved(self) -> list[str]:
        """The experts whose places still hold others."""
        experts = enumerate(self._local_experts())
        return [f"expert {expert}" for place, expert in experts if self._tenants.get(place, expert) != expert]

    def _commit(self) -> None:
        experts = dict(enumerate(self._local_experts()))
        if moved := self._moved():
            raise RuntimeError(f"{self._owner} has not loaded {some_of(moved)} since log2phy changed")
        missing = [
            f"{start}{name} (expert {expert}, shard {projection.shard.parts[part].id!r})"
            for place, expert in experts.items()
            for start, projection in self._projections.items()
            for name, part in projection.missing(place)
        ]
        if missing:
            raise RuntimeError(f"{self._owner} has not loaded {some_of(missing)}")
        for start, projection in self._projections.items():
            projection.commit(f"{self._owner}.{start}weight_scale")
        self._tenants = experts
        self._register()

    def _check_expert(self, expert_id: Any, tensor: Tensor, label: str) -> None:
        count = self.num_experts
        if expert_id is None:
            if list(tensor.shape[:1]) != [count]:
                raise ValueError(
                    f"with no expert_id, {label} must have all {count} experts on its first axis, "
                    f"got shape {list(tensor.shape)}"
                )
        elif not isinstance(expert_id, Integral) or not 0 <= int(expert_id) < count:
            raise ValueError(f"expert_id must be from 0 to {count - 1}, got {expert_id!r}")

    def _materialize(self, device: Device, label: str) -> None:
        """A layer on the meta device gets memory with its first tensor."""
        if device.platform == "meta":
            raise ValueError(f"{label} is on the meta device, so it has no values to load")
        self._allocate(self._lazy.home(device))

    def _allocate(self, device: Device) -> None:
        if self._device.platform == "meta":
            self._convert(device, self._projections["w13_"].spec.dtype)

    def _register(self) -> None:
        for name in self._registered:
            self._parameters.pop(name, None)
        self._registered = {
            start + name: tensor
            for start, projection in self._projections.items()
            for name, tensor in projection.parameters.items()
        }
        self._parameters.update(self._registered)
        for name, tensor in self._registered.items():
            if getattr(tensor, "weight_loader", None) is None:
                tensor.weight_loader = Loader(self, name)

    def _check_parameters(self) -> None:
        for name, tensor in self._registered.items():
            if self._parameters.get(name) is not tensor:
                raise RuntimeError(f"{self._owner}.{name} cannot be assigned; use its weight_loader")

    def _bring_tables(self) -> None:
        """Done as late as this, so that a parameter which its owner moves stays tied."""
        framework, device = self._framework, self._device
        for name in TABLES:
            if (table := getattr(self, name)) is not None and framework.device(table) != device:
                if framework.device(table).platform == "meta":
                    raise RuntimeError(f"{self._owner}.{name} is on the meta device; assign the loaded one")
                vars(self)[name] = framework.copy(table, device)
        places = np.array(self._places, np.int32)
        if self._expert_map is None and (places != np.arange(len(places))).any():
            vars(self)["_expert_map"] = to_tensor(framework, places, device)

    def _convert(self, device: Device, dtype: str) -> None:
        if device != self._device:
            vars(self)["_expert_map"] = None
        for projection in self._projections.values():
            projection.convert(device, dtype)
        self._pending = True
        self._register()


def _item(tensor: Tensor, index: int) -> Tensor:
    """One value keeps an axis, without which Paddle cannot copy it."""
    return tensor[index] if tensor.ndim > 1 else tensor[index : index + 1]
