"""How calibration runs a model: on threads of its own, and to have it write text."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from paddle import Tensor, no_grad

from paddle_impl.graphs.ops import amp_as, amp_state


def inference(products: object = ()) -> Callable[[], AbstractContextManager[None]]:
    """All threads share Paddle's device and stream. It has no way to watch for `products`."""
    amp = amp_state()

    @contextmanager
    def scope() -> Iterator[None]:
        with no_grad(), amp_as(amp):
            yield

    return scope


def generate(model: Any, prompts: Tensor, count: int, choose: Callable[[Tensor, Tensor], Tensor]) -> None:
    from paddleformers.generation import LogitsProcessorList

    model.generate(
        prompts,
        attention_mask=(prompts >= 0).astype("int64"),
        max_new_tokens=count,
        decode_strategy="greedy_search",
        repetition_penalty=1.0,
        use_cache=True,
        logits_processors=LogitsProcessorList([choose]),
    )
