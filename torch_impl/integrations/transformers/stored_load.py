"""Loads our own format: transformers builds and places the model, and `load_checkpoint` fills it."""

from collections.abc import Container, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key
from transformers.integrations.accelerate import get_device

from qlayers._checkpoints.checkpoint import Checkpoint
from qlayers._checkpoints.experts import MIXTRAL_BLOCK
from qlayers._checkpoints.files.tensors import Tensors
from qlayers._checkpoints.formats.native import NativeReader
from qlayers._checkpoints.load.model import load_checkpoint
from qlayers._config.config import QuantConfig
from torch_impl.integrations.transformers.placement import DeviceMap, stand_in, swappable
from torch_impl.layers import Linear
from torch_impl.lazy import TorchLazy
from torch_impl.moe import FusedExperts


class StoredLoad:
    def __init__(self, model: Any, files: list[Path]) -> None:
        if not files:
            raise ValueError("a model in qlayers' format loads from its folder, not from a state dict")
        folder = files[0].parent
        self._model, self._checkpoint = model, (checkpoint := Checkpoint(folder))
        if not isinstance(reader := checkpoint._reader, NativeReader):
            raise ValueError(
                f"the config says qlayers' format, but {checkpoint.tensors.listing} is not in it"
            )
        if {entry.file for entry in checkpoint.tensors.entries.values()} != set(files):
            raise ValueError(f"qlayers reads {checkpoint.tensors.listing}, so it cannot load {files[0].name}")
        self.configs: dict[str, QuantConfig] = {}
        modules = swappable(model)
        _take_model_names(checkpoint.tensors, reader, model, modules)
        for stored, scheme in reader.schemes.items():
            if (path := _owner(stored, modules)) is None:
                raise ValueError(
                    f"{folder} has a quantized {stored}, but {type(model).__name__} has no such "
                    "layer; load it with the class that saved it"
                )
            own = ["weight"] if isinstance(modules[path], nn.Linear) else modules[path]._parameters
            self.configs |= {f"{path}.{name}": scheme.config for name in own}
        # transformers reads what the state dict names, and would take codes for floats.
        self._hiding = model.register_state_dict_post_hook(partial(_hide, self.configs))
        # `load_checkpoint` is the one to report what is left over.
        self._ignored, model._keys_to_ignore_on_load_unexpected = (
            model._keys_to_ignore_on_load_unexpected,
            {"."},
        )

    def place(self, device_map: DeviceMap) -> None:
        """Each quantized weight will be loaded onto the device of its stand-in."""
        if isinstance(device_map, str):
            return  # not worked out yet
        for name in self.configs:
            path, _, own = name.rpartition(".")
            parameter = nn.Parameter(stand_in(self._model.get_parameter(name), get_device(device_map, name)))
            vars(parameter)["_is_hf_initialized"] = True
            self._model.get_submodule(path).register_parameter(own, parameter)

    def finish(self, model: Any) -> None:
        self._hiding.remove()
        model._keys_to_ignore_on_load_unexpected = self._ignored
        load_checkpoint(Linear, TorchLazy(), model, self._checkpoint, None, None, None, FusedExperts)


def _take_model_names(tensors: Tensors, reader: NativeReader, model: Any, modules: Container[str]) -> None:
    """`qlayers quantize` keeps the files' names, which transformers changes for some models as it loads."""
    state, rules = model.state_dict(), get_model_conversion_mapping(model)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings: Any = [rule for rule in rules if not isinstance(rule, WeightConverter)]

    def has_place(name: str) -> bool:
        return any(alias in state for alias in _aliases(name)) or bool(_owner(_path(name), modules))

    def renamed(name: str) -> str:
        if has_place(name):
            return name
        new, conversion = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        # A conversion changes values too, so such a tensor is left to be refused.
        return new if conversion is None and new in state and new not in tensors else name

    paths = {path: _path(renamed(f"{path}.weight")) for path in reader.schemes}
    names = {
        name: paths[path] + name.removeprefix(path) if (path := _path(name)) in paths else renamed(name)
        for name in tensors.entries
    }
    reader.schemes = {paths[path]: scheme for path, scheme in reader.schemes.items()}
    tensors.entries = {names[name]: entry for name, entry in tensors.entries.items()}


def _path(name: str) -> str:
    return name.rpartition(".")[0]


def _aliases(stored: str) -> tuple[str, str]:
    return stored, stored.replace(f".{MIXTRAL_BLOCK}.", ".mlp.")


def _owner(stored: str, paths: Container[str]) -> str | None:
    """The module that a stored linear loads into: each matrix of each expert is stored as one."""
    candidates = (path for name in _aliases(stored) for path in (name, name.rsplit(".", 2)[0]))
    return next((path for path in candidates if path in paths), None)


def _hide(names: Iterable[str], model: nn.Module, state: dict[str, Any], *_: Any) -> None:
    for name in names:
        del state[name]
