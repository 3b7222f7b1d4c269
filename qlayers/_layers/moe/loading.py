"""A `FusedMoE`'s side of the lifecycle in `qlayers._sharding`: which expert goes to which place."""

from numbers import Integral
from typing import Any

import numpy as np

from qlayers._framework.host import loaded_tensor, to_tensor
from qlayers._framework.protocol import Device, Tensor, float_dtype, some_of
from qlayers._layers.moe.placement import integers, logical_experts
from qlayers._sharding.cutting import Source
from qlayers._sharding.lifecycle import LifecycleMixin, Missing
from qlayers._sharding.shard import Window
from qlayers._weight.spec import State

# These are kept as they were given, so that their owner can load or change them later.
TABLES = "e_score_correction_bias", "hash_indices_table", "log2phy"


class ExpertLoadingMixin(LifecycleMixin):
    _places: list[int]  # of each physical expert on this rank, or -1
    _expert_map: Tensor | None  # `_places` on the device, unless each expert is in its own place
    _loaded_experts: dict[int, int]  # the logical expert that was loaded into each place, where that is known
    num_experts: int
    log2phy: Any

    def _local_experts(self) -> list[int]:
        """The logical expert that belongs in each place on this rank."""
        table = None if self.log2phy is None else integers(self._framework, self.log2phy, "log2phy")
        owners, places = logical_experts(table, self.num_experts, len(self._places)), np.array(self._places)
        return owners[places >= 0][places[places >= 0].argsort()].tolist()

    def _weight_loader(
        self,
        name: str,
        loaded_weight: Tensor,
        weight_name: str | None = None,
        shard_id: str | None = None,
        expert_id: int | None = None,
        return_success: bool = False,
    ) -> bool | None:
        """It has vLLM's arguments."""
        is_held = self._load(name, loaded_weight, shard_id, expert_id)
        return is_held if return_success else None

    def _load(self, name: str, tensor: Tensor, shard_id: Any = None, expert_id: int | None = None) -> bool:
        """Says whether this rank holds the expert."""
        label, (stem, item) = f"{self._owner}.{name}", name.split("_", 1)
        if name not in self._registered:
            raise ValueError(f"{self._owner} has no {name}")
        shard = self._sharded[stem + "_"].shard
        # Numbers are refused: one here is likely an expert's, in the wrong place.
        part = shard_id if isinstance(shard_id, str | None) else f"the number {shard_id}"
        height, rows = shard.locate(part, label)
        tensor = loaded_tensor(self._framework, tensor, label)
        self._check_expert(expert_id, tensor, label)
        self._materialize(tensor, label)

        window, experts = Window(range(height), range(shard.k)), self._local_experts()
        for place, expert in enumerate(experts):
            if expert_id in (None, expert):
                own = tensor if expert_id is not None else _item(tensor.detach(), expert)
                where = f"expert {expert}" + (f", shard {part!r}" if part else "")
                self._assign(place, expert)
                self._receive(stem + "_", item, Source(own, f"{label} ({where})", window, rows), place)
        return expert_id is None or expert_id in experts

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

    def _assign(self, place: int, expert: int) -> None:
        """No part of the expert that had the place before `log2phy` changed may stay."""
        if self._loaded_experts.get(place, expert) != expert:
            self._pending = True
            for sharded in self._sharded.values():
                sharded.forget(place)
        self._loaded_experts[place] = expert

    def _moved(self) -> list[str]:
        """The experts whose places still hold others."""
        experts, loaded = enumerate(self._local_experts()), self._loaded_experts
        return [f"expert {expert}" for place, expert in experts if loaded.get(place, expert) != expert]

    def _check_whole(self) -> None:
        if moved := self._moved():
            raise RuntimeError(f"{self._owner} has not loaded {some_of(moved)} since log2phy changed")
        super()._check_whole()

    def _complaint(self, missing: Missing) -> str:
        experts, in_order = self._local_experts(), sorted(missing, key=lambda one: one[1])
        named = [f"{name} (expert {experts[place]}, shard {id!r})" for name, place, id in in_order]
        return f"has not loaded {some_of(named)}"

    def _can_finish(self) -> bool:
        """A table that is on another device may yet be moved by its owner."""
        tables = [table for name in TABLES if (table := getattr(self, name)) is not None]
        are_here = all(self._framework.device(table) == self._device for table in tables)
        return are_here and super()._can_finish() and not self._moved()

    def _prepare_calls(self) -> None:
        """Tables are copied as late as this, so that a parameter which its owner moves stays tied."""
        framework, device, places = self._framework, self._device, np.array(self._places, np.int32)
        for name in TABLES:
            if (table := getattr(self, name)) is not None and framework.device(table) != device:
                if framework.device(table).platform == "meta":
                    raise RuntimeError(f"{self._owner}.{name} is on the meta device; assign the loaded one")
                vars(self)[name] = framework.copy(table, device)
        if self._expert_map is None and (places != np.arange(len(places))).any():
            vars(self)["_expert_map"] = to_tensor(framework, places, device)
        self._loaded_experts = dict(enumerate(self._local_experts()))

    def _convert_weights(self, device: Device, dtype: str) -> None:
        float_dtype(self._framework, "dtype", dtype)
        if device != self._device:
            vars(self)["_expert_map"] = None
        super()._convert_weights(device, dtype)

    def _take_state(self, stem: str, state: State) -> None:
        super()._take_state(stem, state)
        self._loaded_experts = {}  # A state dict knows only places.

    def __getstate__(self) -> dict[str, Any]:
        self._commit()
        if any(sharded.stage.pieces for sharded in self._sharded.values()):
            raise RuntimeError("experts that are half loaded cannot be copied; finish loading them first")
        return super().__getstate__() | {"_expert_map": None, "_pending": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_projections" in state:  # Format 1 had other names.
            state["_sharded"], state["_loaded_experts"] = state.pop("_projections"), state.pop("_tenants", {})
            state["_input_dtype"], state["_ep"].kind = state["_sharded"]["w2_"].spec.dtype, "ep"
        super().__setstate__(state)


def _item(tensor: Tensor, index: int) -> Tensor:
    """One value keeps an axis, without which Paddle cannot copy it."""
    return tensor[index] if tensor.ndim > 1 else tensor[index : index + 1]
