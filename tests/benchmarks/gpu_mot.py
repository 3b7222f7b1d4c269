"""`MoTLinear` beside what torch alone offers: gather, two GEMMs and scatter."""

import copy
from functools import partial

import torch

import qlayers.torch as ql
from tests.benchmarks import gpu_shapes as shapes
from tests.benchmarks import peers, timing
from tests.benchmarks.gpu_compile import compile_ahead
from tests.benchmarks.gpu_results import OURS, print_times

COPIES = 8


def by_indexing(experts, x, *lists):
    y = x.new_empty(len(x), experts[0].out_features)
    for expert, indices in zip(experts, lists, strict=True):
        y[indices] = expert(x[indices])
    return y


def by_index_copy(experts, x, *lists):
    y = x.new_empty(len(x), experts[0].out_features)
    for expert, indices in zip(experts, lists, strict=True):
        y.index_copy_(0, indices, expert(x.index_select(0, indices)))
    return y


BASELINES = {("Indexing", None): by_indexing, ("`index_copy_`", None): by_index_copy}
DENSE = "One dense bf16 GEMM", None


def like_bagel(tokens, text):
    """Half of the text comes before the image, and half after it."""
    return torch.arange(tokens, device=timing.DEVICE).roll(text // 2)


def at_random(tokens, text):
    return torch.randperm(tokens, device=timing.DEVICE)


# Each orders the tokens so that the text comes first.
LAYOUTS = {"Text around an image": like_bagel, "Text at random": at_random}


def mot(results, options):
    """Microseconds for BAGEL's qkv projection. The baselines gather, multiply twice in bf16 and scatter."""
    experts = [peers.float_linear(peers.random_weight(*shapes.MOT_SHAPE)) for _ in range(2)]
    jobs = [(scheme, *size) for scheme in shapes.MOT_SCHEMES for size in shapes.MOT_TOKENS]
    compile_ahead([partial(_run_once, experts, *job) for job in jobs])
    pairs = [copy.deepcopy(experts) for _ in range(COPIES)]
    layers = {one: [partial(function, pair) for pair in pairs] for one, function in BASELINES.items()}
    ours = {f"qlayers {f'`{scheme}`' if scheme else 'bf16'}": (OURS, scheme) for scheme in shapes.MOT_SCHEMES}
    for contender in ours.values():
        with results.attempt(*contender, section="mot"):
            layers[contender] = [ql.MoTLinear.from_float(*pair, contender[1]) for pair in pairs]

    for layout, order in LAYOUTS.items():
        times = {}
        for tokens, text in shapes.MOT_TOKENS:
            x, *lists = inputs = _inputs(order, tokens, text)
            products = [x.float() @ expert.weight.float().T for expert in experts]
            is_text = torch.isin(torch.arange(tokens, device=x.device), lists[0])
            expected = torch.where(is_text[:, None], *products)
            entries = {
                one: partial(peers.checked_calls, layers[one], one[1], inputs, expected) for one in layers
            }
            entries[DENSE] = partial(peers.checked_calls, [pair[1] for pair in pairs], None, [x], products[1])
            labels = {"section": "mot", "layout": layout, "tokens": tokens, "text": text}
            times[f"{tokens} ({text})"] = results.race(entries, **labels)
        ratios = {
            f"{baseline[0]} over {title}": (one[1], [baseline])
            for baseline in BASELINES
            for title, one in ours.items()
        }
        titles = ours | {one[0]: one for one in [*BASELINES, DENSE]}
        print_times(f"{layout}, tokens (text)", times, titles, ratios)


def _inputs(order, tokens, text):
    lists = order(tokens, text).split([text, tokens - text])
    return peers.normal(tokens, shapes.MOT_SHAPE[1]), *(indices.sort().values for indices in lists)


def _run_once(experts, scheme, tokens, text):
    ql.MoTLinear.from_float(*experts, scheme)(*_inputs(like_bagel, tokens, text))
