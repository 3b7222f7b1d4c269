"""Makes diffusers' `save_pretrained` and `from_pretrained`, which pipelines call, use our checkpoints."""

import inspect
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin

from qlayers._checkpoints.files.folder import read_config
from qlayers._weight.holder import WeightHolder
from torch_impl.functions import FUNCTIONS

_UNSUPPORTED = "variant", "push_to_hub", "use_flashpack", "save_function"
_PASSED_ON = "subfolder", "device_map", "max_memory", "offload_folder"


def wrap_saving_and_loading() -> None:
    """On the class, since a model cannot know when a part of it is quantized. Others go on as before."""
    owner: Any = ModelMixin
    save, load = owner.save_pretrained, owner.from_pretrained.__func__

    @wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        if not any(isinstance(module, WeightHolder) for module in self.modules()):
            return save(self, *args, **kwargs)
        given = inspect.signature(save).bind(self, *args, **kwargs).arguments
        if refused := [option for option in _UNSUPPORTED if given.get(option)]:
            raise ValueError(f"save_pretrained takes no {refused[0]} for a model with qlayers' layers")
        if given.get("is_main_process", True):
            FUNCTIONS.save_checkpoint(self, given["save_directory"], overwrite=True)

    @wraps(load)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        if "qlayers" not in read_config(Path(str(name), kwargs.get("subfolder") or "")):
            return load(cls, name, **kwargs)
        dtype = kwargs.get("dtype") or kwargs.get("torch_dtype") or torch.float32
        options = {key: kwargs.get(key) for key in _PASSED_ON}
        return FUNCTIONS.from_pretrained(name, model_class=cls, dtype=dtype, **options)

    owner.save_pretrained, owner.from_pretrained = save_pretrained, classmethod(from_pretrained)
