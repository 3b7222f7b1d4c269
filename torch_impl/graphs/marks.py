"""Noticing a change in place with no kernel, where the version counter is missing or cannot be read."""

from itertools import count
from math import nan
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from torch_impl.graphs.ops import define

# Before, Dynamo did not count `x[i] = 0`, nor in 2.6 any write under `inference_mode`.
_DYNAMO_COUNTS_WRITES = torch.__version__ >= "2.10"
_serials = count()


def _traced_version(x: Tensor) -> Tensor:
    """Nothing uses its result, so compilers drop it."""
    return x.new_empty((0, 0, 0), dtype=torch.uint8)


def _fake_traced_version(x: Tensor) -> Tensor:
    """Dynamo shows traced code a shape, and not a version. Each graph has fake tensors that count anew."""
    serial = vars(x).setdefault("_qlayers_serial", next(_serials))
    return x.new_empty((serial, next(_serials) if x.is_inference() else x._version, 0), dtype=torch.uint8)


traced_version = define("traced_version", _traced_version, _fake_traced_version)


class _Watched(Tensor):
    """An inference tensor has this class until an op writes to it, or makes a view that could."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = _run_watched
        if is_dynamo_compiling():  # With `fullgraph=True`, the error shows the line below.
            run = torch.compiler.disable(run)  # Compile the whole module whose linears `fuse` has joined.
        return run(func, args, kwargs or {})


def _run_watched(func: Any, args: Any, kwargs: Any) -> Any:
    if is_compiling():  # A compiler is looking at its inputs.
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    marks = [(one, mark(one)) for one in tree_leaves((args, kwargs)) if type(one) is _Watched]
    for tensor, _ in marks:
        unwatch(tensor)
    result = func(*args, **kwargs)
    # An op that writes returns its target, or nothing.
    results = [one for one in tree_leaves(result) if isinstance(one, Tensor) and one.layout == torch.strided]
    for tensor, own in marks if result is not None else ():
        if not any(torch._C._is_alias_of(tensor, one) for one in results):  # type: ignore[attr-defined]
            _start_watching(tensor, own)
    return result


def _start_watching(tensor: Any, own: object) -> None:
    tensor._qlayers_mark, tensor.__class__ = own, _Watched


def mark(tensor: Tensor) -> object:
    if is_dynamo_compiling():
        return tuple(traced_version(tensor).shape) if _DYNAMO_COUNTS_WRITES else nan  # which equals nothing
    if type(tensor) is _Watched:
        return vars(tensor).get("_qlayers_mark")
    return None if tensor.is_inference() else tensor._version


def watch(tensor: Tensor) -> object:
    """Another subclass cannot be watched, so its mark never comes again."""
    if (own := mark(tensor)) is None:
        own = object()
        if type(tensor) is Tensor:
            _start_watching(tensor, own)
    return own


def unwatch(tensor: Any) -> None:
    if not is_compiling() and type(tensor) is _Watched:
        vars(tensor).pop("_qlayers_mark", None)
        tensor.__class__ = Tensor  # type: ignore[assignment]
