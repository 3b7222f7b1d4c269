"""End to end: one decoding step of a model shaped like Llama-3-8B, in which only the linears differ."""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import qlayers.torch as ql
from tests.benchmarks import gpu_shapes as shapes
from tests.benchmarks import peers
from tests.benchmarks.gpu_results import OURS, cell, check, print_table, speedup
from tests.benchmarks.timing import DEVICE

CONTENDERS = {"qlayers `wint4`": (OURS, "wint4"), "Humming INT4": ("Humming", "wint4"), "bf16": peers.CUBLAS}
FUSED = "qlayers, fused", "wint4"


class Decoder:
    """All but the blocks' linears. Every step decodes the last position of a full KV cache, greedily."""

    def __init__(self, batch):
        hidden = shapes.LLAMA["o"][0]
        self.head_size = size = hidden // shapes.HEADS
        self.embedding = peers.normal(shapes.VOCABULARY, hidden)
        self.head = peers.random_weight(shapes.VOCABULARY, hidden)
        self.norm = partial(functional.rms_norm, normalized_shape=[hidden], weight=self.head.new_ones(hidden))
        self.caches = peers.normal(shapes.BLOCKS, 2, batch, shapes.KV_HEADS, shapes.CONTEXT, size)
        self.tokens = torch.randint(shapes.VOCABULARY, (batch,), device=DEVICE)
        angles = (shapes.CONTEXT - 1) * 500_000 ** -(torch.arange(0, size, 2) / size)
        self.cos = angles.cos().repeat(2).to(self.head)
        self.sin = torch.cat([-angles.sin(), angles.sin()]).to(self.head)

    def step(self, blocks):
        x = functional.embedding(self.tokens, self.embedding)
        for block, cache in zip(blocks, self.caches, strict=True):
            x = self.block(block, x, partial(self._attend, keys=cache[0], values=cache[1]))
        logits = functional.linear(self.norm(x), self.head)
        torch.argmax(logits, dim=1, out=self.tokens)
        return logits

    def block(self, block, x, attend):
        if isinstance(block, FusedBlock):
            return block(x, attend)
        x = x + block["o"](attend(block["qkv"](self.norm(x))))
        gate, up = block["gate_up"](self.norm(x)).chunk(2, dim=1)
        return x + block["down"](functional.silu(gate) * up)

    def _attend(self, qkv, keys, values):
        heads = qkv.unflatten(1, (-1, self.head_size))
        qk, v = heads.split([shapes.HEADS + shapes.KV_HEADS, shapes.KV_HEADS], dim=1)
        rotated = torch.addcmul(qk * self.cos, qk.roll(self.head_size // 2, dims=2), self.sin)
        q, k = rotated.split([shapes.HEADS, shapes.KV_HEADS], dim=1)
        keys[:, :, -1], values[:, :, -1] = k, v
        # The heads that share a key head go in as its queries, so the cache is read once.
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            mixed = functional.scaled_dot_product_attention(
                q.unflatten(1, (shapes.KV_HEADS, -1)), keys, values
            )
        return mixed.flatten(1)


class FusedBlock(nn.Module):
    """The same block as a module, whose norms and residuals `fuse` hands to its products."""

    def __init__(self, weights):
        super().__init__()
        self.qkv, self.o = (peers.our_linear(weights[name], "wint4") for name in ("qkv", "o"))
        halves = map(peers.float_linear, (*weights["gate_up"].chunk(2), weights["down"]))
        self.mlp = ql.GatedMLP.from_float(*halves, "wint4")
        like = {"device": DEVICE, "dtype": weights["o"].dtype}
        self.first, self.second = (nn.RMSNorm(self.o.out_features, eps=1e-6, **like) for _ in range(2))

    def forward(self, x, attend):
        x = x + self.o(attend(self.qkv(self.first(x))))
        return x + self.mlp(self.second(x))


def _fused_blocks(weights):
    block, hidden = FusedBlock(weights).eval(), len(weights["o"])
    example = peers.normal(2, hidden), lambda qkv: qkv[:, :hidden]
    return [ql.fuse(copy.deepcopy(block), example) for _ in range(shapes.BLOCKS)]


def decoder(results, options):
    """Tokens per second of a Llama-3-8B-shaped decoder with random weights, under a CUDA graph."""
    weights = {name: peers.random_weight(*shape) for name, shape in shapes.LLAMA.items()}
    peers.compile_linears(CONTENDERS.values(), weights.values(), shapes.BATCHES)
    models = {}
    for contender in CONTENDERS.values():
        with results.attempt(*contender, section="decoder"):
            block = {name: peers.make_linear(contender, weight) for name, weight in weights.items()}
            models[contender] = [copy.deepcopy(block) for _ in range(shapes.BLOCKS)]
    fused = {}
    with results.attempt(OURS, "wint4", section="decoder"):
        fused = {FUSED: _fused_blocks(weights)}
    times = {}
    for batch in shapes.BATCHES:
        rest = Decoder(batch)
        entries = {
            one: partial(_checked_calls, rest, blocks, one[1], weights) for one, blocks in models.items()
        }
        entries |= {
            one: partial(_fused_calls, rest, blocks, models[OURS, "wint4"]) for one, blocks in fused.items()
        }
        times[batch] = results.race(entries, section="decoder", tokens=batch)
    rows = {
        title: [
            cell(batch * 1e6 / race[one] if one in race else None, "{:.0f}") for batch, race in times.items()
        ]
        for title, one in (CONTENDERS | {"qlayers `wint4` with `fuse`": FUSED}).items()
    }
    for title, peer in ("qlayers over Humming", ("Humming", "wint4")), ("qlayers over bf16", peers.CUBLAS):
        rows[title] = [cell(speedup(race, "wint4", [peer]), "**{:.2f}**") for race in times.values()]
    over_humming = (
        race["Humming", "wint4"] / race[FUSED] if {("Humming", "wint4"), FUSED} <= race.keys() else None
        for race in times.values()
    )
    rows["With `fuse` over Humming"] = [cell(ratio, "**{:.2f}**") for ratio in over_humming]
    print_table(f"Context of {shapes.CONTEXT}, batch", times, rows)


def _checked_calls(rest, blocks, scheme, weights):
    # Random blocks amplify any rounding, so the linears are compared with float ones and the logits are not.
    for name, weight in weights.items():
        peers.check_linear(blocks[-1][name], scheme, peers.normal(len(rest.tokens), weight.shape[1]), weight)
    return _steps(rest, blocks)


def _fused_calls(rest, blocks, plain):
    """One block is compared with the same weights unfused, and with no attention to amplify roundings."""
    x = peers.normal(len(rest.tokens), len(rest.head.T))
    found, expected = (rest.block(one[-1], x, lambda qkv: qkv[:, : x.shape[1]]) for one in (blocks, plain))
    check(found, expected, "wint8")
    return _steps(rest, blocks)


def _steps(rest, blocks):
    if not rest.step(blocks).isfinite().all():
        raise AssertionError("the logits are not finite")
    return [partial(rest.step, blocks)] * 2
