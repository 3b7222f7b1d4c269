"""How calibration runs a model: on threads of its own, and to have it write text."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qlayers._framework.modes import Product

MATMULS = torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm


def inference(products: Iterable[tuple[Tensor, Product]] = ()) -> Callable[[], AbstractContextManager[None]]:
    by_view = {_view_of(matrix): product for matrix, product in products}
    casts = {k: torch.get_autocast_dtype(k) for k in ("cpu", "cuda") if torch.is_autocast_enabled(k)}
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    @contextmanager
    def scope() -> Iterator[None]:
        with torch.no_grad(), ExitStack() as stack:
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # Runs leave a model's `sdpa_kernel` blocks out of order, which would keep its choice for good.
            for kind in "flash", "mem_efficient", "math", "cudnn":
                is_on = getattr(torch.backends.cuda, f"{kind}_sdp_enabled")()
                stack.callback(getattr(torch.backends.cuda, f"enable_{kind}_sdp"), is_on)
            if stream is not None:
                stack.enter_context(torch.cuda.device(stream.device))
                stack.enter_context(torch.cuda.stream(stream))
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            stack.enter_context(_Products(by_view))
            yield

    return scope


def forked_random() -> AbstractContextManager[None]:
    return torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])


class _Products(TorchFunctionMode):
    """Any mode also turns off the fused path of `nn.TransformerEncoderLayer`, which calls no linear."""

    def __init__(self, by_view: dict[Hashable, Product]) -> None:
        super().__init__()
        self._by_view = by_view

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if func is nn.functional.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            result = self._multiply(given["input"], given["weight"], given.get("bias"))
        elif func in MATMULS and not kwargs and args[1].ndim == 2:
            result = self._multiply(args[0], args[1].T, None)
        return func(*args, **kwargs) if result is None else result

    def _multiply(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor | None:
        is_plain = type(matrix) in (Tensor, nn.Parameter) and matrix.layout == torch.strided
        product = self._by_view.get(_view_of(matrix)) if is_plain else None
        return product(x, bias) if product else None


def _view_of(matrix: Tensor) -> Hashable:
    return matrix.data_ptr(), matrix.shape, matrix.stride()


def generate(model: Any, prompts: Tensor, count: int, choose: Callable[[Tensor, Tensor], Tensor]) -> None:
    plain = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True}
    mask = torch.ones_like(prompts)
    model.generate(prompts, attention_mask=mask, max_new_tokens=count, logits_processor=[choose], **plain)
