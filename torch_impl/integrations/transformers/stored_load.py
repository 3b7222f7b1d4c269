"""Loads our own format: transformers builds and places the model, and `load_checkpoint` fills it."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.accelerate import get_device

from qlayers._checkpoints.checkpoint import Checkpoint, quantized_paths
from qlayers._checkpoints.formats.native import NativeReader
from qlayers._checkpoints.load.model import load_checkpoint
from qlayers._checkpoints.stored import StoredLinear
from qlayers._config.config import QuantConfig
from qlayers._layers.foreign import is_float_linear
from torch_impl.integrations.transformers.names import TransformersNames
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
        TransformersNames(model).adopt(checkpoint, model.state_dict())
        for stored in quantized_paths(checkpoint.tensors):
            # Each matrix of each expert is stored as a linear.
            if (path := next(filter(modules.__contains__, (stored, stored.rsplit(".", 2)[0])), None)) is None:
                raise ValueError(
                    f"{folder} has a quantized {stored}, but {type(model).__name__} has no such "
                    "layer; load it with the class that saved it"
                )
            config = reader.scheme_of(StoredLinear(checkpoint.tensors, stored)).config
            own = ["weight"] if is_float_linear(Linear._models, modules[path]) else modules[path]._parameters
            self.configs |= {f"{path}.{name}": config for name in own}
        # transformers reads what the state dict names, and would take codes for floats.
        self._hiding = model.register_state_dict_post_hook(partial(_hide, self.configs))
        # `load_checkpoint` is the one to report what is left over. Earlier releases keep a list here.
        self._ignored = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = {"."} if isinstance(self._ignored, set) else ["."]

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


def mark_initialized(root: nn.Module) -> None:
    """A model that is built around this one gives random values to whatever lacks the mark."""
    for model in (module for module in root.modules() if isinstance(module, PreTrainedModel)):
        for part in (*model.modules(), *model.parameters(), *model.buffers()):
            vars(part)["_is_hf_initialized"] = True


def _hide(names: Iterable[str], model: nn.Module, state: dict[str, Any], *_: Any) -> None:
    for name in names:
        del state[name]
