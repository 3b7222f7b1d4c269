"""Tensors on the meta device, and how they get memory."""

import copy

import torch
from torch import Tensor, nn

from qlayers._framework.protocol import Device


class TorchLazy:
    def holds_back(self) -> bool:
        return torch.get_default_device().type == "meta"

    def home(self, first: Device) -> Device:
        return first

    def lacks_memory(self, tensor: Tensor) -> bool:
        return tensor.is_meta

    def materialize(self, placeholder: Tensor, memory: Tensor) -> Tensor:
        if isinstance(placeholder, nn.Parameter):
            memory = nn.Parameter(memory, placeholder.requires_grad)
        vars(memory).update(vars(placeholder))
        return memory

    def computed_buffers(self, module: nn.Module, ancestors: list[nn.Module]) -> dict[str, Tensor]:
        """transformers computes such buffers, as the rotary frequencies, in a model's `_init_weights`."""
        owner = next((m for m in reversed([*ancestors, module]) if hasattr(m, "_init_weights")), None)
        if owner is None or not all(parameter.is_meta for parameter in module.parameters()):
            return {}
        # Two runs over different fills agree only on what they wrote.
        runs = []
        for fill in (0, 1):
            twin = copy.deepcopy(module)
            for part in twin.modules():
                for name, buffer in part.named_buffers(recurse=False):
                    part._buffers[name] = torch.full_like(buffer, fill, device="cpu")
            with torch.no_grad(), torch.device("cpu"):
                owner._init_weights(twin)  # type: ignore[operator]
            runs.append(dict(twin.named_buffers(remove_duplicate=False)))
        return {name: buffer for name, buffer in runs[0].items() if torch.equal(buffer, runs[1][name])}
