"""`MoTLinear` beside vLLM-Omni's kernel, and what torch alone offers: gather, two GEMMs and scatter."""

import copy
from functools import partial

import torch

import qlayers.torch as ql
from tests.benchmarks import gpu_shapes as shapes
from tests.benchmarks import peers, timing
from tests.benchmarks.bundle.omni import omni_mot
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
OMNI = "vLLM-Omni"


def like_bagel(tokens, text):
    """Half of the text comes before the image, and half after it."""
    return torch.arange(tokens, device=timing.DEVICE).roll(text // 2)


def at_random(tokens, text):
    return torch.randperm(tokens, device=timing.DEVICE)


# Each orders the tokens so that the text comes first.
LAYOUTS = {"Text around an image": like_bagel, "Text at random": at_random}


def mot(results, options):
    """Microseconds for BAGEL's qkv projection. The baselines gather, multiply twice in bf16 and scatter."""
    beside_floats(results, {(OMNI, scheme): _omni for scheme in shapes.MOT_SCHEMES}, section="mot")


def beside_floats(results, rivals, **labels):
    """`rivals` maps further contenders, each for one of our schemes, to what makes their layers."""
    experts = [peers.float_linear(peers.random_weight(*shapes.MOT_SHAPE)) for _ in range(2)]
    jobs = [(scheme, *size) for scheme in shapes.MOT_SCHEMES for size in shapes.MOT_TOKENS]
    compile_ahead([partial(_run_once, experts, *job) for job in jobs])
    pairs = [copy.deepcopy(experts) for _ in range(COPIES)]
    layers = {one: [partial(function, pair) for pair in pairs] for one, function in BASELINES.items()}
    ours = {(OURS, scheme): _ours for scheme in shapes.MOT_SCHEMES}
    for contender, make in (ours | rivals).items():
        with results.attempt(*contender, **labels):
            layers[contender] = make(pairs, contender[1])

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
            point = {"layout": layout, "tokens": tokens, "text": text}
            times[f"{tokens} ({text})"] = results.race(entries, **labels, **point)
        ratios = {
            f"{baseline[0]} over {_title(one)}": (one[1], [baseline])
            for baseline in BASELINES
            for one in ours
        }
        ratios |= {
            f"{name} over {_title((OURS, scheme))}": (scheme, [(name, scheme)]) for name, scheme in rivals
        }
        titles = {_title(one): one for one in ours | rivals} | {one[0]: one for one in [*BASELINES, DENSE]}
        print_times(f"{layout}, tokens (text)", times, titles, ratios)


def _ours(pairs, scheme):
    return [ql.MoTLinear.from_float(*pair, scheme) for pair in pairs]


def _omni(pairs, scheme):
    return omni_mot(*(expert.weight for expert in pairs[0]), len(pairs), fp8=scheme is not None)


def _title(contender):
    name, scheme = contender
    return f"{name} `{scheme}`" if scheme else f"{name} bf16"


def _inputs(order, tokens, text):
    lists = order(tokens, text).split([text, tokens - text])
    return peers.normal(tokens, shapes.MOT_SHAPE[1]), *(indices.sort().values for indices in lists)


def _run_once(experts, scheme, tokens, text):
    ql.MoTLinear.from_float(*experts, scheme)(*_inputs(like_bagel, tokens, text))
