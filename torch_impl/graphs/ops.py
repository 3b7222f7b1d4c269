"""What all the ops have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_impl.framework import TorchFramework

FRAMEWORK = TorchFramework()
_LIBRARY = torch.library.Library("qlayers", "FRAGMENT")


def define(name: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`torch.library.custom_op` would add its autograd wrapper to every call, wanted or not."""
    _LIBRARY.define(name + torch.library.infer_schema(run, mutates_args=()))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qlayers::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.qlayers, name).default


def rows_like(x: Tensor, width: int, dtype: str | None = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], width), dtype=getattr(torch, dtype) if dtype else None)
