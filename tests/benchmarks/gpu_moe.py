"""The whole `FusedMoE` layer beside its peers' two GEMMs alone.

The peers are given their routing, and run no gate and no combine. In FP8, Humming quantizes its inputs,
and DeepGEMM is given them quantized and gathered.
"""

from functools import partial

import torch
from torch.nn.functional import silu

import qlayers.torch as ql
from tests.benchmarks import gpu_shapes as shapes
from tests.benchmarks import peers
from tests.benchmarks.bundle import deepgemm
from tests.benchmarks.bundle.calls import Gemm
from tests.benchmarks.bundle.marlin import marlin_moe
from tests.benchmarks.gpu_compile import compile_ahead
from tests.benchmarks.gpu_results import OURS, check, print_times
from tests.benchmarks.peers_humming import expert_product, prepared_layer

GROUPED_MM, MARLIN = ("torch._grouped_mm", None), ("Marlin", "wint4")
HUMMING_LAYOUTS = {"Humming, indexed": "indexed", "Humming, grouped": "grouped_contiguous"}
DEEPGEMM = {(f"DeepGEMM, {layout}", "block_wise_fp8"): layout for layout in deepgemm.LAYOUTS}


class Batch:
    """Tokens, their routing, and inputs for the peers' GEMMs. A row is a token at one of its experts."""

    def __init__(self, logits):
        self.logits, self.x = logits, peers.normal(len(logits), shapes.HIDDEN)
        best, self.ids = logits.topk(shapes.TOP_K)
        self.factors = best.softmax(dim=1)
        self.row_experts = self.ids.flatten()
        self.rows = (
            self.x.repeat_interleave(shapes.TOP_K, dim=0),
            peers.normal(self.ids.numel(), shapes.INTERMEDIATE),
        )
        self.by_expert = self.row_experts.argsort(stable=True)

    def product(self, rows, weights):
        """In float32, expert by expert."""
        y = torch.empty(len(rows), weights.shape[1], device=rows.device)
        for expert in self.row_experts.unique().tolist():
            (own,) = torch.where(self.row_experts == expert)
            y[own] = rows[own].float() @ weights[expert].float().T
        return y

    def output(self, w13, w2):
        gate, up = self.product(self.rows[0], w13).chunk(2, dim=1)
        y = self.product(silu(gate) * up, w2).unflatten(0, self.ids.shape)
        return (y * self.factors[..., None]).sum(dim=1)


def batches(tokens):
    """Random routings. The first token's experts never repeat, so L2 is cold even when it is alone."""
    logits = peers.normal(tokens, shapes.EXPERTS, dtype=torch.float32)
    ranking = logits[0].argsort()
    count = shapes.EXPERTS // shapes.TOP_K if tokens <= 64 else 4
    return [Batch(logits[:, ranking.roll(i * shapes.TOP_K)[ranking.argsort()]]) for i in range(count)]


def our_layer(weights, scheme):
    return ql.FusedMoE.from_float(*weights, top_k=shapes.TOP_K, quant_config=scheme, renormalize=True)


def grouped_mm_calls(weights, batch):
    ends = batch.row_experts.bincount(minlength=shapes.EXPERTS).cumsum(0).int()
    return [
        partial(torch._grouped_mm, rows[batch.by_expert], weight.mT, offs=ends)
        for rows, weight in zip(batch.rows, weights, strict=True)
    ]


def humming_calls(layers, layout, batch):
    if layout == "indexed":
        inputs = (batch.x, shapes.TOP_K), (batch.rows[1], 1)
    else:
        inputs = [(rows[batch.by_expert], 1) for rows in batch.rows]
    return [
        partial(expert_product(layer, layout, batch.ids, top_k), x)
        for layer, (x, top_k) in zip(layers, inputs, strict=True)
    ]


def bundled_calls(calls_for, batch, **options):
    return calls_for(batch.ids, batch.x, batch.rows[1], **options)


def random_experts():
    sizes = (2 * shapes.INTERMEDIATE, shapes.HIDDEN), (shapes.HIDDEN, shapes.INTERMEDIATE)
    return [peers.random_weight(shapes.EXPERTS, *size) for size in sizes]


def beside_marlin(results, **labels):
    """Microseconds by token count, for our `wint4` layer and Marlin's two GEMMs."""
    weights, times = random_experts(), {}
    layer, marlin = our_layer(weights, "wint4"), marlin_moe(*weights)
    for tokens in shapes.MOE_TOKENS:
        many = batches(tokens)
        products = [many[0].product(*pair) for pair in zip(many[0].rows, weights, strict=True)]
        entries = {
            (OURS, "wint4"): partial(_checked_layer, layer, "wint4", many),
            MARLIN: partial(_checked_gemms, partial(bundled_calls, marlin), MARLIN, many, products),
        }
        times[tokens] = results.race(entries, **labels, tokens=tokens)
    return times


def moe(results, options):
    """Microseconds for Qwen3-30B-A3B's experts: our whole layer, with routing, and the peers' two GEMMs."""
    weights, ours, humming = random_experts(), {}, {}
    for scheme in shapes.MOE_SCHEMES:
        with results.attempt(OURS, scheme, section="moe"):
            ours[scheme] = our_layer(weights, scheme)
        with results.attempt("Humming", scheme, section="moe"):
            humming[scheme] = [prepared_layer(weight, scheme) for weight in weights]
    gemms = {GROUPED_MM: partial(grouped_mm_calls, weights)}
    for scheme, layers in humming.items():
        gemms |= {(name, scheme): partial(humming_calls, layers, it) for name, it in HUMMING_LAYOUTS.items()}

    routings = {tokens: batches(tokens) for tokens in shapes.MOE_TOKENS}
    firsts = [first for first, *_ in routings.values()]
    compile_ahead(
        [partial(layer, batch.x, batch.logits) for batch in firsts for layer in ours.values()]
        + [partial(_run_once, calls_for, batch) for batch in firsts for calls_for in gemms.values()]
    )
    # DeepGEMM's layout is a setting of the whole process, so it cannot compile on threads.
    with results.attempt("DeepGEMM", "block_wise_fp8", section="moe"):
        calls_for = deepgemm.deepgemm_moe(*weights)
        gemms |= {one: partial(bundled_calls, calls_for, layout=layout) for one, layout in DEEPGEMM.items()}
    times = {}
    for tokens, many in routings.items():
        entries = {
            (OURS, scheme): partial(_checked_layer, layer, scheme, many) for scheme, layer in ours.items()
        }
        products = [many[0].product(*pair) for pair in zip(many[0].rows, weights, strict=True)]
        entries |= {one: partial(_checked_gemms, gemms[one], one, many, products) for one in gemms}
        times[tokens] = results.race(entries, section="moe", tokens=tokens)

    for scheme in shapes.MOE_SCHEMES:
        rivals = {name: (name, scheme) for name in HUMMING_LAYOUTS}
        titles = {"qlayers, whole layer": (OURS, scheme), "`torch._grouped_mm`, bf16": GROUPED_MM, **rivals}
        ratios = {
            "`torch._grouped_mm` over qlayers": (scheme, [GROUPED_MM]),
            "Faster Humming over qlayers": (scheme, rivals.values()),
        }
        if layouts := [one for one in DEEPGEMM if one[1] == scheme]:
            titles |= {one[0]: one for one in layouts}
            ratios["Fastest DeepGEMM over qlayers"] = scheme, layouts
        print_times(f"`{scheme}`, M", times, titles, ratios)


def _checked_layer(layer, scheme, many):
    # The reference has the layer's own weights, so only activations are rounded: x, and the gate's output.
    rounding = scheme if ql.get_config(scheme).activations else None
    check(
        layer(many[0].x, many[0].logits), many[0].output(*layer.dequantized_weights()), rounding, roundings=2
    )
    return [partial(layer, batch.x, batch.logits) for batch in many]


def _checked_gemms(calls_for, contender, many, products):
    name, scheme = contender
    pairs = [calls_for(batch) for batch in many]
    for call, expected in zip(pairs[0], products, strict=True):
        if isinstance(call, Gemm):
            check(call.result(), expected, scheme)
        else:
            in_order = HUMMING_LAYOUTS.get(name) == "indexed"
            check(call(), expected if in_order else expected[many[0].by_expert], scheme)
    for pair in pairs[1:]:
        _run(pair)  # Another routing may need another kernel, which a graph cannot compile.
    return [partial(_run, pair) for pair in pairs]


def _run_once(calls_for, batch):
    _run(calls_for(batch))


def _run(calls):
    for call in calls:
        call()
