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
FUSED, PLAIN = (OURS, "wint4"), ("qlayers, not fused", "wint4")
_TITLES, _RATIO = {"With `fuse`": FUSED, "Without": PLAIN}, {"Without over with": ("wint4", [PLAIN])}


def llamas(auto_class, blocks):
    """Each contender's model, with the same random weights. `lm_head` stays float, as in checkpoints."""
    config = transformers.LlamaConfig(
        vocab_size=shapes.VOCABULARY,
        hidden_size=shapes.LLAMA["down"][0],
        intermediate_size=shapes.LLAMA["down"][1],
        num_hidden_layers=blocks,
        num_attention_heads=shapes.HEADS,
        num_key_value_heads=shapes.KV_HEADS,
    )
    with torch.device(DEVICE):
        plain = auto_class.from_config(config, dtype=torch.bfloat16).eval()
    ql.quantize_model(plain.base_model, "wint4")
    return {FUSED: ql.fuse(copy.deepcopy(plain)), PLAIN: plain}


def fusing(results, options):
    """Microseconds for a block of transformers' Llama-3-8B in `wint4`, with no context."""
    models = llamas(transformers.AutoModel, _BLOCKS)
    plain = models[PLAIN]
    times = {}
    for batch in shapes.BATCHES:
        x = torch.randn(batch, 1, plain.config.hidden_size, dtype=torch.bfloat16, device=DEVICE)
        angles = plain.rotary_emb(x, torch.ones(1, 1, device=DEVICE))
        entries = {one: partial(_checked_calls, model, plain, x, angles) for one, model in models.items()}
        times[f"Batch {batch}"] = results.race(entries, section="fusing", tokens=batch)
    print_times("", times, _TITLES, _RATIO)


def compiled(results, options):
    """Microseconds for a token of transformers' Llama-3-8B in `wint4`, compiled, with a static cache."""
    models = llamas(transformers.AutoModelForCausalLM, shapes.BLOCKS)
    entries = {one: partial(compiled_steps, model, models[PLAIN]) for one, model in models.items()}
    times = results.race(entries, section="compiled", tokens=1)
    print_times("", {f"Batch 1, cache of {_CACHE}": times}, _TITLES, _RATIO)


def _checked_calls(model, plain, x, angles):
    calls = [partial(block, x, position_embeddings=angles) for block in model.layers]
    for call, block in zip(calls, plain.layers, strict=True):
        check(call(), block(x, position_embeddings=angles), "wint8")
    return calls * 2


def compiled_steps(model, plain):
    prompt = torch.arange(_PROMPT, device=DEVICE)[None]
    step = _next_step(model, torch.compile(model, fullgraph=True, dynamic=False), prompt)
    # The blocks round independently, so their errors add in quadrature.
    check(step(), _next_step(plain, plain, prompt)(), "wint8", len(plain.model.layers) ** 0.5)
    step()
    return [step] * 2


def _next_step(model, decode, prompt):
    """Each step, and each replay of one, takes the cache's next place."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=_CACHE)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    model(prompt, **{name: cache})
    token = prompt[:, -1:].clone()
    return lambda: decode(token, **{name: cache}).logits
