"""What `fuse` gains in a transformers model."""

import copy
import inspect
from functools import partial

import torch
import transformers

import qlayers.torch as ql
from tests.benchmarks import gpu_shapes as shapes
from tests.benchmarks.gpu_results import OURS, check, print_times
from tests.benchmarks.timing import DEVICE

_BLOCKS = 4  # whose weights are several times the size of L2
_PROMPT, _CACHE = 16, 256  # with room for every step that is timed
CONTENDERS = {"With `fuse`": (OURS, "wint4"), "Without": ("qlayers, not fused", "wint4")}


def fusing(results, options):
    """Microseconds for a block of transformers' Llama-3-8B in `wint4`: with no context, and compiled."""
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=shapes.LLAMA["down"][0],
        intermediate_size=shapes.LLAMA["down"][1],
        num_hidden_layers=_BLOCKS,
        num_attention_heads=shapes.HEADS,
        num_key_value_heads=shapes.KV_HEADS,
    )
    with torch.device(DEVICE):
        plain = ql.quantize_model(
            transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval(), "wint4"
        )
    models = dict(zip(CONTENDERS.values(), (ql.fuse(copy.deepcopy(plain)), plain), strict=True))
    times = {}
    for batch in shapes.BATCHES:
        x = torch.randn(batch, 1, config.hidden_size, dtype=torch.bfloat16, device=DEVICE)
        angles = plain.rotary_emb(x, torch.ones(1, 1, device=DEVICE))
        entries = {one: partial(_checked_calls, model, plain, x, angles) for one, model in models.items()}
        times[f"Batch {batch}"] = results.race(entries, section="fusing", tokens=batch)

    prompt = torch.randint(config.vocab_size, (1, _PROMPT), device=DEVICE)
    entries = {one: partial(_compiled_steps, model, plain, prompt) for one, model in models.items()}
    steps = results.race(entries, section="fusing", tokens=1, compiled_blocks=_BLOCKS)
    times[f"Batch 1, compiled, static cache of {_CACHE}"] = {
        one: time / _BLOCKS for one, time in steps.items()
    }
    print_times("", times, CONTENDERS, {"Without over with": ("wint4", [CONTENDERS["Without"]])})


def _checked_calls(model, plain, x, angles):
    calls = [partial(block, x, position_embeddings=angles) for block in model.layers]
    for call, block in zip(calls, plain.layers, strict=True):
        check(call(), block(x, position_embeddings=angles), "wint8")
    return calls * 2


def _compiled_steps(model, plain, prompt):
    """Decoding steps of the whole model, so a block's time has its share of the embedding and the mask."""
    step = _next_step(model, torch.compile(model, fullgraph=True, dynamic=False), prompt)
    check(step(), _next_step(plain, plain, prompt)(), "wint8", _BLOCKS)
    step()
    return [step] * 2


def _next_step(model, decode, prompt):
    """Each step, and each replay of one, takes the cache's next place."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=_CACHE)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    model(prompt, **{name: cache})
    token = prompt[:, -1:].clone()
    return lambda: decode(token, **{name: cache}).last_hidden_state
