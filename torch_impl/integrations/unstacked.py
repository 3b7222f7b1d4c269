"""Stacked experts that `FusedMoE` cannot run: their own forward goes on, over a linear for each matrix."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qlayers._models.experts import follows_interface

# For classes outside transformers' interface for experts: whether each stack's matrices are [K, N].
_STACKS = {
    "JetMoeParallelExperts": {"weight": False},
    "AriaGroupedExpertsGemm": {"weight": True},
    "DbrxExpertGLU": {"w1": False, "v1": False, "w2": True},
}


class Stack:
    """Stands for a tensor of stacked matrices. One expert's is its linear's weight, and takes the kernels."""

    def __init__(self, experts: list[nn.Module], names: Sequence[str], transposed: bool) -> None:
        self._experts, self._names, self._transposed = experts, names, transposed

    def __getitem__(self, expert: int | Tensor) -> Any:
        first, *others = weights = [getattr(self._experts[expert], name).weight for name in self._names]
        if self._transposed:
            return torch.cat(weights).T if others else first.T
        return _Parts(weights) if others else first

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self._experts), *self[0].shape])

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


class _Parts:
    """Stands for a matrix whose rows are those of several weights, which each take the kernels."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._weights = weights

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cat(self._weights), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and len(args) == 2 and not kwargs:
            return torch.cat([func(args[0], weight) for weight in args[1]._weights], -1)
        args, kwargs = tree_map_only(cls, lambda parts: torch.cat(parts._weights), (args, kwargs or {}))
        return func(*args, **kwargs)


def is_unstacked(module: Any) -> bool:
    return any(isinstance(value, Stack) for value in getattr(module, "__dict__", {}).values())


def unstacked(module: Any, parts: Mapping[str, Sequence[str]] | None = None) -> nn.Module | None:
    """Expert 3's `up_proj` becomes the linear `3.up_proj`, as in published files. Nothing is copied.

    `parts` has other names for a stack's linears. Several share its rows equally.
    """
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
        stack, own = twin._parameters.pop(name), (parts or {}).get(name, [name])
        for expert, matrix in zip(experts, stack.detach().view(count, -1, stack.shape[-1]), strict=True):
            for part, rows in zip(own, (matrix.T if transposed else matrix).chunk(len(own)), strict=True):
                linear = nn.Linear(rows.shape[1], len(rows), bias=False, device="meta")
                linear.weight = nn.Parameter(rows, stack.requires_grad)
                expert.add_module(part, linear)
        setattr(twin, name, Stack(experts, own, transposed))
    return twin.train(module.training)
