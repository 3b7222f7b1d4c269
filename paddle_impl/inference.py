"""How calibration runs a model: on threads of its own, and to have it write text."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from paddle import Tensor, arange, get_rng_state, jit, no_grad, ones, set_rng_state
from paddle.jit.dy2static.program_translator import ProgramTranslator

from paddle_impl.graphs.ops import amp_as, amp_state


def inference(products: object = ()) -> Callable[[], AbstractContextManager[None]]:
    """All threads share Paddle's device and stream. It has no way to watch for `products`."""
    amp = amp_state()

    @contextmanager
    def scope() -> Iterator[None]:
        with no_grad(), amp_as(amp), ExitStack() as undo:
            undo.callback(jit.enable_to_static, ProgramTranslator().enable_to_static)
            jit.enable_to_static(False)
            yield

    return scope


@contextmanager
def forked_random() -> Iterator[None]:
    state = get_rng_state()
    try:
        yield
    finally:
        set_rng_state(state)


@no_grad()
def generate(model: Any, prompts: Tensor, count: int, choose: Callable[[Tensor, Tensor], Tensor]) -> None:
    """PaddleFormers' own `generate` fails when it is given a processor of logits."""
    (rows, length), tokens, cache = prompts.shape, prompts, None
    for end in range(length, length + count):
        output = model(
            tokens,
            position_ids=arange(end - tokens.shape[1], end).tile([rows, 1]).to(prompts.place),
            attention_mask=ones([rows, end], "bool").to(prompts.place),
            past_key_values=cache,
            use_cache=True,
            return_dict=True,
        )
        tokens, cache = choose(tokens, output.logits[:, -1]).argmax(1, keepdim=True), output.past_key_values
