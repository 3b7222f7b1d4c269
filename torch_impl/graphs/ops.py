"""What all the ops have in common."""

import inspect
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_impl.framework import TorchFramework

FRAMEWORK = TorchFramework()
_LIBRARY = torch.library.Library("qlayers", "FRAGMENT")
_ASKS_WITHOUT_A_GUARD = torch.__version__ >= "2.9"  # Older releases compile each side of a limit instead.


def define(name: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`torch.library.custom_op` would add its autograd wrapper to every call, wanted or not."""
    _LIBRARY.define(name + _schema(run))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qlayers::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.qlayers, name).default


def _schema(run: Callable[..., Any]) -> str:
    """torch 2.6 knows lists only by their older spelling."""

    def respelled(parameter: inspect.Parameter) -> inspect.Parameter:
        if typing.get_origin(parameter.annotation) is not list:
            return parameter
        return parameter.replace(annotation=typing.List[typing.get_args(parameter.annotation)])  # type: ignore[misc]  # noqa: UP006

    def prototype() -> None: ...

    signature = inspect.signature(run)
    vars(prototype)["__signature__"] = signature.replace(
        parameters=[*map(respelled, signature.parameters.values())]
    )
    return torch.library.infer_schema(prototype, mutates_args=())


def surely_at_most(count: int, limit: int) -> bool:
    if not (_ASKS_WITHOUT_A_GUARD and torch.compiler.is_compiling()):
        return count <= limit
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which is slow to import

    return statically_known_true(count <= limit)


def rows_like(x: Tensor, width: int, dtype: str | None = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], width), dtype=getattr(torch, dtype) if dtype else None)
