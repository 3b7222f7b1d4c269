"""Stacked experts that `FusedMoE` cannot run: their own forward goes on, over a linear for each matrix."""

from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qlayers._models.experts import follows_interface

# For classes outside transformers' interface for experts: whether each stack's matrices are [K, N].
_STACKS = {
    "JetMoeParallelExperts": {"weight": False},
    "DbrxExpertGLU": {"w1": False, "v1": False, "w2": True},
}


class Stack:
    """Stands for a tensor of stacked matrices. One expert's is its linear's weight, and takes the kernels."""

    def __init__(self, experts: list[nn.Module], name: str, transposed: bool) -> None:
        self._experts, self._name, self._transposed = experts, name, transposed

    def __getitem__(self, expert: int | Tensor) -> Tensor:
        weight = getattr(self._experts[expert], self._name).weight
        return weight.T if self._transposed else weight

    def view(self, shape: tuple[int, int, int]) -> Any:
        """DBRX keeps its stacks flat, and splits them on each call."""
        return self if shape[1:] == self[0].shape else self._stacked().view(shape)

    def _stacked(self) -> Tensor:
        return torch.stack([self[expert] for expert in range(len(self._experts))])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("_") or name == "data":  # A write would be lost.
            raise AttributeError(f"quantized experts have no {name}; each has a linear layer of its own")
        return getattr(self[0] if name in ("dtype", "device") else self._stacked(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls._stacked, (args, kwargs or {}))
        return func(*args, **kwargs)


def is_unstacked(module: Any) -> bool:
    return any(isinstance(value, Stack) for value in getattr(module, "__dict__", {}).values())


def unstacked(module: Any) -> nn.Module | None:
    """Expert 3's `up_proj` becomes the linear `3.up_proj`, as in published files. Nothing is copied."""
    stacks = _STACKS.get(type(module).__name__)
    if follows_interface(module):
        names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        stacks = dict.fromkeys(names, module.is_transposed)
    if stacks is None or not stacks.keys() <= module._parameters.keys():
        return None
    twin = copy(module)
    twin._parameters, twin._modules = dict(module._parameters), dict(module._modules)
    if follows_interface(module):  # Its other implementations take whole stacks.
        twin.config = copy(module.config)
        twin.config._experts_implementation = "eager"
    count = getattr(module, "moe_num_experts", None) or len(getattr(module, next(iter(stacks))))
    experts = [nn.Module() for _ in range(count)]
    twin._modules |= {str(index): expert for index, expert in enumerate(experts)}
    for name, transposed in stacks.items():
        stack = twin._parameters.pop(name)
        for expert, matrix in zip(experts, stack.detach().view(count, -1, stack.shape[-1]), strict=True):
            matrix = matrix.T if transposed else matrix
            linear = nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
            linear.weight = nn.Parameter(matrix, stack.requires_grad)
            expert.add_module(name, linear)
        setattr(twin, name, Stack(experts, name, transposed))
    return twin.train(module.training)
