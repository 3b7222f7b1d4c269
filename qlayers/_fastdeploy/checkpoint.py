"""Finds FastDeploy's layers in a checkpoint, and parts its tensors between our loader and FastDeploy's."""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from qlayers._checkpoints.checkpoint import Checkpoint, quantized_paths, read_layer
from qlayers._checkpoints.experts import unstack
from qlayers._checkpoints.files.tensors import Axis, Entry, Tensors
from qlayers._checkpoints.stored import MARKERS
from qlayers._config.config import QuantConfig
from qlayers._fastdeploy.layers import kind_of
from qlayers._framework.host import loaded_tensor, to_array, to_tensor
from qlayers._framework.protocol import Device, Framework, Module, Tensor, some_of
from qlayers._weight.spec import WeightSpec
from qlayers._weight.weight import build_weight

# FastDeploy's fused layers, and what checkpoints call their parts.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "up_gate_proj": ("gate_proj", "up_proj"),
    "qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}
# FastDeploy renames what comes before the first numbered block, as from `model` to `qwen2`.
_PATH = re.compile(r"(?P<root>.*?)(?P<block>[^.]+\.\d+\.)(?P<rest>.*)")
_EXPERTS = re.compile(r".*\.experts(?=\.)")


class QuantizedFiles:
    """Which of a checkpoint's linears and mixtures of experts are quantized."""

    def __init__(self, folder: str, paddle_arch: int | None) -> None:
        self.checkpoint = Checkpoint(folder, paddle_arch)
        tensors = self.checkpoint.tensors
        marked = [*quantized_paths(tensors), *(name for name in tensors.entries if name.endswith("_blocks"))]
        self._paths = {_experts_in(path) or path for path in marked}
        self._roots = {parts["root"] for parts in map(_PATH.fullmatch, self._paths) if parts}

    def path_of(self, layer: Module) -> str | None:
        """The layer's path as the files would have it, if all of it is quantized there."""
        path = layer_path(layer)
        ways = [path]
        if parts := _PATH.fullmatch(path):
            ways = [root + parts["block"] + parts["rest"] for root in self._roots]
        found = [way for way in ways if way in self._paths or self._paths.issuperset(_parts_of(way))]
        return path if path in found else found[0] if len(found) == 1 else None

    def scheme_at(self, path: str) -> QuantConfig:
        """It reads one whole matrix."""
        layer, _ = split(self.checkpoint, [path])
        unstack(layer.tensors, path)
        return read_layer(layer, quantized_paths(layer.tensors)[0])[1].config


def layer_path(layer: Module) -> str:
    if kind_of(layer) == "moe":
        return _experts_in(layer.weight_key_map["down_proj_expert_weight_key"]) or ""
    return layer.prefix


def split(checkpoint: Checkpoint, paths: Iterable[str]) -> tuple[Checkpoint, Checkpoint]:
    """The tensors of the layers at these paths, and the rest. FastDeploy's linears keep their biases."""
    owners = {part for path in paths for part in (path, *_parts_of(path))}
    inside: dict[str, Entry] = {}
    outside: dict[str, Entry] = {}
    for name, entry in checkpoint.tensors.entries.items():
        owner, _, last = name.rpartition(".")
        is_inside = _experts_in(name) in owners or (owner in owners and last != "bias")
        (inside if is_inside else outside)[name] = entry
    return _with_entries(checkpoint, inside), _with_entries(checkpoint, outside)


def paths_in(checkpoint: Checkpoint, paths: Iterable[str]) -> list[str]:
    """Those of the layers for which it has any tensor."""
    owners = {_experts_in(name) or name.rpartition(".")[0] for name in checkpoint.tensors.entries}
    return [path for path in paths if owners.intersection([path, *_parts_of(path)])]


def as_stored(framework: Framework, checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    for name in checkpoint.tensors.entries:
        yield name, loaded_tensor(framework, checkpoint.tensors.read(name), name)


def as_floats(
    framework: Framework, checkpoint: Checkpoint, prefixes: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    """For layers that FastDeploy builds float, such as routers and the head. `prefixes` are all layers'.

    Quantized blocks that the model lacks, such as a draft model's, are left out.
    """
    paths, blocks = quantized_paths(checkpoint.tensors), {None, *map(_block_in, prefixes)}
    by_owner = defaultdict(list)
    for name in checkpoint.tensors.entries:
        if not name.endswith("bias"):  # FastDeploy loads a linear's, and a router's for its scores.
            by_owner[name.rpartition(".")[0]].append(name)
    if decoded := [path for path in paths if _block_in(path) in blocks]:
        warnings.warn(f"FastDeploy holds {some_of(decoded)} as floats, decoded from the files", stacklevel=2)
    for path in decoded:
        stored, plain = read_layer(checkpoint, path)
        if left := [name for name in by_owner[path] if name not in checkpoint.tensors.used]:
            raise checkpoint.tensors.error(left[0], "has no place in the model")
        state = {name: to_tensor(framework, array, Device("cpu")) for name, array in plain.by_name().items()}
        spec = WeightSpec(framework, plain.config, stored.n, stored.k, "float32")
        values = build_weight(spec, state).dequantize()
        is_flipped = framework.transposed != checkpoint.transposed
        yield f"{path}.weight", framework.copy(values.T) if is_flipped else values
    quantized = {name for path in paths for name in by_owner[path]}
    floats = {name: entry for name, entry in checkpoint.tensors.entries.items() if name not in quantized}
    yield from as_stored(framework, _with_entries(checkpoint, floats))


def only_floats(weights: Iterable[tuple[str, Tensor]], folder: str | None) -> Iterator[tuple[str, Tensor]]:
    """FastDeploy would skip packed codes, and cast others. A folder is checked before anything is loaded."""

    def checked(name: str) -> str:
        if name.rpartition(".")[2] in MARKERS or name.endswith("_blocks"):
            raise ValueError(f"{name} is quantized, and a model that was built from floats loads only floats")
        return name

    names: Iterable[str] = ()
    with suppress(OSError, ValueError):  # FastDeploy reads more kinds of folder.
        names = Tensors(Path(folder)).entries if folder else ()
    for name in names:
        checked(name)
    return ((checked(name), tensor) for name, tensor in weights)


def in_memory(framework: Framework, like: Checkpoint, weights: Iterable[tuple[str, Tensor]]) -> Checkpoint:
    """A checkpoint in the format of `like`, of tensors that come from elsewhere."""
    checkpoint = copy.copy(like)
    arrays = {name: to_array(framework, tensor) for name, tensor in weights}
    checkpoint.tensors = _Arrays(like.tensors, arrays)
    return checkpoint


class _Arrays(Tensors):
    def __init__(self, like: Tensors, arrays: Mapping[str, np.ndarray]) -> None:
        self.listing, self.config, self.used, self._arrays = like.listing, like.config, set(), arrays
        self.entries = {
            name: Entry(Path("load_weights"), name, array.shape, array.dtype.name, 0, array.nbytes)
            for name, array in arrays.items()
        }
        self._drop_spare_axes()

    def _read(self, entry: Entry, rows: Axis, columns: Axis) -> np.ndarray:
        array = self._arrays[entry.name].reshape(-1)
        matrix = array[entry.start // array.itemsize :][: rows.size * columns.size].reshape(rows.size, -1)
        return matrix[rows.start : rows.stop, columns.start : columns.stop].copy()


def _with_entries(checkpoint: Checkpoint, entries: dict[str, Entry]) -> Checkpoint:
    part = copy.copy(checkpoint)
    part.tensors = copy.copy(checkpoint.tensors)
    part.tensors.entries, part.tensors.used = entries, set()
    return part


def _parts_of(path: str) -> list[str]:
    parent, dot, name = path.rpartition(".")
    return [parent + dot + part for part in FUSED.get(name, [name])]


def _experts_in(name: str) -> str | None:
    return found[0] if (found := _EXPERTS.match(name)) else None


def _block_in(path: str) -> str | None:
    return parts["block"] if (parts := _PATH.fullmatch(path)) else None
