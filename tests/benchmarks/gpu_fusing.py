"""What `fuse` gains in a transformers model."""

import copy
from functools import partial

import torch
import transformers

import qlayers.torch as ql
from tests.benchmarks import gpu_shapes as shapes
from tests.benchmarks.gpu_results import OURS, check, print_times
from tests.benchmarks.timing import DEVICE

_BLOCKS = 4  # whose weights are several times the size of L2
CONTENDERS = {"With `fuse`": (OURS, "wint4"), "Without": ("qlayers, not fused", "wint4")}


def fusing(results, options):
    """Microseconds for a block of transformers' Llama-3-8B in `wint4`, with no context."""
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
        times[batch] = results.race(entries, section="fusing", tokens=batch)
    print_times("Batch", times, CONTENDERS, {"Without over with": ("wint4", [CONTENDERS["Without"]])})


def _checked_calls(model, plain, x, angles):
    calls = [partial(block, x, position_embeddings=angles) for block in model.layers]
    for call, block in zip(calls, plain.layers, strict=True):
        check(call(), block(x, position_embeddings=angles), "wint8")
    return calls * 2
