"""diffusers' part of `ql.from_pretrained`."""

from typing import Any

import diffusers
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from qlayers._api.pretrained import Pretrained

_OUR_KEYS = "quantization_config", "qlayers", "dtype"


def load(source: Pretrained, dtype: torch.dtype, device: torch.device) -> nn.Module:
    kind: Any = source.model_class or getattr(diffusers, source.settings["_class_name"], None)
    if kind is None:
        raise ValueError(f"diffusers has no {source.settings['_class_name']}; give a model_class")
    settings = {key: value for key, value in source.settings.items() if key not in _OUR_KEYS}
    # Only parameters go without memory. Buffers, such as rotary tables, are computed here and now.
    with register_module_parameter_registration_hook(_without_memory):
        model, unused = kind.from_config(settings, return_unused_kwargs=True, **source.options)
    if unknown := unused.keys() & source.options.keys():
        raise TypeError(f"{kind.__name__} takes no option {', '.join(sorted(unknown))}")
    wide = set(model._keep_in_fp32_modules or ())
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype if wide.isdisjoint(name.split(".")) else torch.float32)
    source.fill(model, device)
    model.register_to_config(_name_or_path=source.name)
    return model


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
