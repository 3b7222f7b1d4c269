"""A `FusedMoE`'s side of the lifecycle in `qlayers._sharding`: which expert goes to which place."""

import warnings
from numbers import Integral
from typing import Any

import numpy as np

from qlayers._framework.host import loaded_tensor, to_tensor
from qlayers._framework.protocol import Device, Tensor, float_dtype, some_of
from qlayers._layers.moe.placement import integers, logical_experts
from qlayers._layers.moe.tables import TablesMixin
from qlayers._sharding.cutting import Source
from qlayers._sharding.lifecycle import LifecycleMixin, Missing
from qlayers._sharding.shard import Window
from qlayers._weight.spec import State
from qlayers._weight.stamp import Stamp


class ExpertLoadingMixin(LifecycleMixin, TablesMixin):
    _places: list[int]  # of each physical expert on this rank, or -1
    _expert_map: Tensor | None  # `_places` on the device, unless each expert is in its own place
    _loaded_experts: dict[int, int]  # the logical expert that was loaded into each place, where that is known
    # Calls use a copy of `log2phy` that is renewed with each load, so the two cannot disagree.
    _log2phy: Tensor | None = None
    _log2phy_seen: tuple[Tensor, int] = None, 0  # the tensor that it was copied from, and its version
    num_experts: int
    local_num_experts: int

    def process_weights_after_loading(self) -> None:
        """Makes all that was loaded take effect, and `log2phy` as it is now. The first call would do so too.

        Call it after moving the owner of a routing table to another device than the layer's.

        Raises:
            RuntimeError: If a tensor has not come, or an expert that `log2phy` moved. Nothing is lost.
        """
        self._pending |= self._log2phy is not None or not self._tables_are_here()
        self._finish_loading()

    def _log2phy_changed(self) -> bool:
        """As far as the host can tell without waiting for the device."""
        table, (seen, version) = self.log2phy, self._log2phy_seen
        return table is not seen or self._framework.version(table) != version

    def _renew_log2phy(self) -> None:
        """In place if it can be, so that captured graphs follow."""
        framework, table, old = self._framework, self.log2phy, self._log2phy
        if table is None and old is None:
            return
        new, self._pending = None, True
        if table is not None:
            new = framework.parameter(
                to_tensor(framework, integers(framework, table, "log2phy"), self._device)
            )
            if old is not None and (old.shape, framework.device(old)) == (new.shape, self._device):
                framework.assign(old, new)
                new = old
        vars(self).update(
            _log2phy=new, _log2phy_seen=(table, 0 if table is None else framework.version(table))
        )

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
        self._renew_log2phy()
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
        return self._tables_are_here() and super()._can_finish() and not self._moved()

    def _prepare_calls(self) -> None:
        framework, device, places = self._framework, self._device, np.array(self._places, np.int32)
        self._bring_tables(self._owner)
        self._renew_log2phy()
        if self._expert_map is None and (places != np.arange(len(places))).any():
            vars(self)["_expert_map"] = to_tensor(framework, places, device)
        self._loaded_experts = dict(enumerate(self._local_experts()))

    def _convert_weights(self, device: Device, dtype: str) -> None:
        float_dtype(self._framework, "dtype", dtype)
        if device != self._device:
            vars(self)["_expert_map"] = None
        super()._convert_weights(device, dtype)

    def _expect(self, stem: str, *form: Any) -> None:
        super()._expect(stem, *form)
        self._renew_log2phy()

    def _take_state(self, stem: str, state: State) -> None:
        self._materialize(state["weight"], stem + "weight")
        for place, expert in enumerate(self._local_experts()):
            self._assign(place, expert)
        self._renew_log2phy()
        super()._take_state(stem, state)

    def _stamp(self, stem: str) -> Stamp | None:
        """Unquantized experts need one only where they might not be all of them, whole and in order."""
        loaded = self._loaded_experts
        if len(loaded) < self.local_num_experts:
            loaded = dict(enumerate(self._local_experts())) | loaded
        held = [loaded[place] for place in range(self.local_num_experts)]
        stamp = self._expected_stamp(stem, held)
        is_usual = self.log2phy is None and self._tp.size == 1 and held == list(range(self.num_experts))
        return None if is_usual and self._sharded[stem].spec.config is None else stamp

    def _expected_stamp(self, stem: str, experts: list[int] | None = None) -> Stamp:
        experts, (format, rank) = experts or self._local_experts(), super()._expected_stamp(stem)
        is_run = experts == list(range(experts[0], experts[-1] + 1))
        which = f"{experts[0]}-{experts[-1]}" if is_run else ",".join(map(str, experts))
        return Stamp(format, f"{rank} experts {which}".strip()).fitted()

    def _check_stamp(self, stem: str, found: Stamp | None, prefix: str) -> None:
        super()._check_stamp(stem, found, prefix)
        experts = self._local_experts()
        is_shuffled = len(experts) == self.num_experts and experts != sorted(set(experts))
        if is_shuffled and not (found and found.share):
            warnings.warn(
                f"{prefix}weight does not say which experts it holds. They are taken to be in this layer's "
                f"order, {experts}, which is wrong if they were saved in another",
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        self._commit()
        if any(sharded.stage.pieces for sharded in self._sharded.values()):
            raise RuntimeError("experts that are half loaded cannot be copied; finish loading them first")
        made_again = {"_expert_map": None, "_log2phy": None, "_log2phy_seen": (None, 0)}
        return super().__getstate__() | made_again | {"_pending": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_projections" in state:  # Format 1 had other names.
            state["_sharded"], state["_loaded_experts"] = state.pop("_projections"), state.pop("_tenants", {})
            state["_input_dtype"], state["_ep"].kind = state["_sharded"]["w2_"].spec.dtype, "ep"
        super().__setstate__({"_table_owners": {}} | state)


def _item(tensor: Tensor, index: int) -> Tensor:
    """One value keeps an axis, without which Paddle cannot copy it."""
    return tensor[index] if tensor.ndim > 1 else tensor[index : index + 1]
