"""Which experts a rank holds, and which slice of each."""

from typing import Any

import numpy as np

from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device, Framework, Models, Module, Tensor
from qlayers._layers.parallel import RowMixin
from qlayers._sharding.group import Collectives, Group
from qlayers._sharding.shard import Part, Shard, check_size


def shards(hidden: int, intermediate: int, tp: Group) -> tuple[Shard, Shard]:
    """Of w13 and w2. Their parts have Mixtral's names, as in vLLM."""
    check_size("hidden_size", hidden)
    check_size("intermediate_size", intermediate)
    if intermediate % tp.size:
        raise ValueError(f"intermediate_size={intermediate} is not divisible by tp_size={tp.size}")
    own = range(tp.rank * intermediate // tp.size, (tp.rank + 1) * intermediate // tp.size)
    w13 = Shard((Part("w1", intermediate, own), Part("w3", intermediate, own)), hidden, range(hidden))
    return w13, Shard((Part("w2", hidden, range(hidden)),), intermediate, own)


def check_apart(collectives: Collectives, tp: Group, ep: Group) -> None:
    """Processes that divide both the experts and their insides would leave most of the sum to nobody."""
    if tp.size == 1 or ep.size == 1 or any(collectives.place(g.handle) != (g.rank, g.size) for g in (tp, ep)):
        return
    world = collectives.place(None)
    if tp.handle is ep.handle or (world and world[1] < tp.size * ep.size):
        raise ValueError(
            f"tp_size={tp.size} with ep_size={ep.size} takes {tp.size * ep.size} processes, and a tp_group "
            "and an ep_group that have only this one in common. For whole experts, leave out the tp_ options"
        )


def local_experts(framework: Framework, expert_map: Any, physical: int, ep: Group) -> np.ndarray:
    """For each physical expert, its place on this rank or -1. By default each rank has a run of them."""
    if expert_map is None:
        if physical < ep.size:
            raise ValueError(f"ep_size={ep.size} is more than the {physical} experts")
        own = np.array_split(np.arange(physical), ep.size)[ep.rank]
        places = np.full(physical, -1, np.int32)
        places[own] = np.arange(len(own))
        return places
    places = integers(framework, expert_map, "expert_map")
    if places.shape != (physical,):
        raise ValueError(f"expert_map must have shape [{physical}], got {list(places.shape)}")
    taken = np.sort(places[places != -1])
    if not taken.size or (taken != np.arange(taken.size)).any():
        raise ValueError(
            f"expert_map must give this rank's experts the places 0, 1, 2... once each, and the others -1; "
            f"got {places.tolist()}"
        )
    return places


def logical_experts(log2phy: np.ndarray | None, logical: int, physical: int) -> np.ndarray:
    """The expert that each physical one is a copy of. Where `log2phy` is silent, they repeat in order."""
    owners = np.arange(physical) % logical
    if log2phy is None:
        return owners
    if log2phy.shape[:1] != (logical,) or log2phy.ndim > 2 or not log2phy.size:
        raise ValueError(
            f"log2phy must have shape [{logical}] or [{logical}, copies], got {list(log2phy.shape)}"
        )
    if log2phy.min() < 0 or log2phy.max() >= physical:
        raise ValueError(
            f"log2phy must name experts 0 to {physical - 1}, got {log2phy.min()} to {log2phy.max()}"
        )
    copies, wanted = log2phy.reshape(logical, -1), np.arange(logical)[:, None]
    owners[copies] = wanted
    if (shared := copies[owners[copies] != wanted]).size:
        raise ValueError(f"log2phy sends different experts to physical expert {shared[0]}")
    return owners


def adds_shared(models: Models, shared: Module, tp: Group, ep: Group, lacks_experts: bool) -> bool:
    """Whether this rank adds its shared experts' output, so that the sum over all ranks has it once."""
    if not isinstance(shared, models.module_type):
        raise TypeError(f"shared_experts must be a module, got {type(shared).__name__}")
    if lacks_experts and ep.size == 1:
        raise ValueError("shared_experts with an expert_map needs ep_rank and ep_size, to be counted once")
    ranks, rank = _partial_place(models, shared)
    if ranks == 1:
        return tp.rank == ep.rank == 0
    if ranks == tp.size * ep.size:
        return True
    for along, across in (tp, ep), (ep, tp):
        if (ranks, rank) == (along.size, along.rank):
            return across.rank == 0
    raise ValueError(
        f"shared_experts leaves a sum over {ranks} ranks, of which this is rank {rank}. It is neither "
        f"tp_rank={tp.rank} of {tp.size} nor ep_rank={ep.rank} of {ep.size}"
    )


def _partial_place(models: Models, module: Module) -> tuple[int, int]:
    """Over how many ranks the module's output has yet to be summed, and which of them this is."""
    if isinstance(module, RowMixin) and not module.reduce_results:
        return module.tp_size, module.tp_rank
    return max((_partial_place(models, child) for _, child in models.children(module)), default=(1, 0))


def as_table(framework: Framework, log2phy: Any) -> Tensor | None:
    if log2phy is None or isinstance(log2phy, framework.tensor_type):
        return log2phy
    return to_tensor(framework, integers(framework, log2phy, "log2phy"), Device("cpu"))


def integers(framework: Framework, values: Tensor, name: str) -> np.ndarray:
    """A tensor, array or list in int32."""
    array = to_array(framework, values) if isinstance(values, framework.tensor_type) else np.asarray(values)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype.name}")
    return array.astype(np.int32)
