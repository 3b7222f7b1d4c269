"""Device maps, and what stands in a float weight's place until its layer is swapped."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qlayers._layers.foreign import is_float_linear
from qlayers._models.experts import holds_fused_experts
from torch_impl.layers import Linear

DeviceMap = dict[str, Any] | str | None


def check_device_map(device_map: DeviceMap) -> None:
    """accelerate offloads by assigning to a layer's tensors, which a packed weight cannot follow."""
    places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise ValueError(
            f"qlayers cannot offload to the CPU or the disk, but the device map uses {sorted(places)}. "
            'Give the GPUs more room, or run the whole model with device_map="cpu"'
        )


def stand_in(weight: Tensor, device: torch.device | str | int) -> Tensor:
    """The weight's shape and dtype, over the memory of one element."""
    return torch.zeros((), dtype=weight.dtype, device=device).expand(weight.shape)


def swappable(model: nn.Module) -> dict[str, nn.Module]:
    """Its float linears and fused experts, by path."""
    return {
        path: module
        for path, module in model.named_modules()
        if is_float_linear(Linear._models, module) or holds_fused_experts(Linear._models, module)
    }


@contextmanager
def hooks_lifted(model: nn.Module) -> Iterator[None]:
    """Hands accelerate's hooks, which carry inputs between devices, from modules to what replaces them."""
    hooks = {
        path: module._hf_hook for path, module in swappable(model).items() if hasattr(module, "_hf_hook")
    }
    if not hooks:
        yield
        return
    from accelerate.hooks import add_hook_to_module, remove_hook_from_module

    for path in hooks:
        remove_hook_from_module(module := model.get_submodule(path))
        # That leaves the class's own forward as an attribute, which would pass for a custom one.
        if getattr(module.forward, "__func__", None) is type(module).forward:
            vars(module).pop("forward", None)
    yield
    for path, hook in hooks.items():
        add_hook_to_module(model.get_submodule(path), hook)
