"""Autocast and `torch.compile`, as a layer sees them."""

from collections.abc import Callable
from functools import wraps
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling
from torch.nn.modules import module

from qlayers._api.functional import Functional
from qlayers._weight.weight import QuantizedWeight
from torch_impl.graphs.linear import TracedWeight
from torch_impl.graphs.marks import mark, unwatch, watch
from torch_impl.graphs.ops import FRAMEWORK, surely_at_most
from torch_impl.inference import forked_random, inference


class TorchModes:
    surely_at_most = staticmethod(surely_at_most)
    mark, watch, unwatch = staticmethod(mark), staticmethod(watch), staticmethod(unwatch)
    inference = staticmethod(inference)
    forked_random = staticmethod(forked_random)

    def any(self) -> bool:
        return is_compiling() or _is_any_autocast_enabled()

    def tracing(self) -> bool:
        return is_compiling()

    def may_defer(self) -> bool:
        """A global hook sees every module's result."""
        return not (module._global_forward_hooks or module._global_forward_pre_hooks)

    def version(self, tensor: Tensor) -> int | None:
        return None if is_compiling() or tensor.is_inference() else tensor._version

    def versioned(self, compute: Callable[[], Tensor]) -> Tensor:
        if is_compiling() or not torch.is_inference_mode_enabled():
            return compute()
        with torch.inference_mode(False), torch.no_grad():
            return compute()

    def untraced(self, call: Callable[[], None]) -> None:
        if torch.compiler.is_compiling():  # With `fullgraph=True`, the error shows the line below.
            call = torch.compiler.disable(call)  # Compile the whole block that `fuse` has changed.
        call()

    def is_compiled_alone(self, layer: torch.nn.Module) -> bool:
        return not is_compiling() and layer._compiled_call_impl is not None

    def compiled_callers(self) -> int:
        names = (frame.f_globals.get("__name__") for frame, _ in walk_stack(None))
        return sum(name == "torch._dynamo.eval_frame" for name in names)

    def autocast_dtype(self, x: Tensor) -> str | None:
        kind = x.device.type
        if kind == "meta" or not torch.is_autocast_enabled(kind):
            return None
        return FRAMEWORK.dtype_name(torch.get_autocast_dtype(kind))

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(getattr(torch, dtype))

    def traceable(self, weight: QuantizedWeight) -> Any:
        return TracedWeight(weight) if is_compiling() else weight


def outside_graphs(functional: Functional[Tensor, torch.dtype]) -> Functional[Tensor, torch.dtype]:
    """A graph breaks at each function. Dynamo would otherwise trace the launchers and their compilers."""

    def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            return (torch.compiler.disable(function) if is_compiling() else function)(*arguments, **options)

        return call

    public = [name for name in dir(Functional) if not name.startswith("_")]
    vars(functional).update({name: untraced(getattr(functional, name)) for name in public})
    return functional


def finish_loading(finish: Callable[[], None]) -> None:
    """No graph can hold this step. With `fullgraph=True`, the error shows the line below."""
    if torch.compiler.is_compiling():  # Dynamo would pass over a function that does not name `torch`.
        finish = torch.compiler.disable(finish)  # Call process_weights_after_loading() first.
    finish()
