"""Times the public layer beside cuBLAS and Humming: python -m tests.benchmarks.gpu_linear

Needs `pip install humming-kernels`. A figure is microseconds summed over a model's projections.
"""

import argparse
import copy
from collections import Counter, defaultdict
from functools import partial

import torch
from humming.layer import HummingLayer

import qlayers.torch as ql
from tests.benchmarks.timing import copies, gpu_microseconds, host_microseconds

# (N, K) of Llama-3-8B's qkv, o, gate_up and down projections.
SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
HUMMING_FORMATS = {"wint4": {"dtype": "int4", "group_size": 128}, "wint8": {"dtype": "int8"}}


def humming_layer(linear, scheme):
    n, k = linear.weight.shape
    layer = HummingLayer(
        shape_n=n, shape_k=k, weight_config=dict(HUMMING_FORMATS[scheme]), torch_dtype=linear.weight.dtype
    ).cuda()
    layer.load_from_unquantized(linear.weight.data)
    layer.transform()
    return layer


def contenders(scheme, n, k):
    linear = torch.nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    linear.weight.normal_(std=0.02)
    count = copies(ql.quantize(linear.weight, scheme).nbytes)
    return {
        "qlayers": [ql.Linear.from_float(linear, scheme) for _ in range(count)],
        "Humming": [humming_layer(linear, scheme) for _ in range(count)],
        "cuBLAS bf16": [copy.deepcopy(linear) for _ in range(copies(2 * n * k))],
    }


def measure(scheme, token_counts, verbose):
    totals, host = defaultdict(Counter), {}
    for n, k in SHAPES:
        layers = contenders(scheme, n, k)
        for tokens in token_counts:
            x = torch.randn(tokens, k, device="cuda", dtype=torch.bfloat16)
            ours = layers["qlayers"][0]
            expected = x.float() @ ours.dequantized_weight().T
            assert (ours(x) - expected).norm() < 4e-3 * expected.norm(), "a wrong result is not worth timing"
            times = gpu_microseconds(
                {name: [partial(one, x) for one in many] for name, many in layers.items()}
            )
            totals[tokens].update(times)
            if verbose:
                print(f"{scheme} N={n} K={k} M={tokens}:", *(f"{name} {t:.1f}" for name, t in times.items()))
        x = torch.randn(1, k, device="cuda", dtype=torch.bfloat16)
        host = host or {name: host_microseconds(partial(many[0], x)) for name, many in layers.items()}
    return totals, host


def report(scheme, totals, host):
    def row(title, cells):
        print(f"| {title} | {' | '.join(cells)} |")

    row(f"`{scheme}`, M", map(str, totals))
    print("|---" * (len(totals) + 1) + "|")
    for name in host:
        row(name, (f"{times[name]:.1f}" for times in totals.values()))
    ratios = (
        min(t for name, t in times.items() if name != "qlayers") / times["qlayers"]
        for times in totals.values()
    )
    row("Faster peer over qlayers", (f"**{ratio:.2f}**" for ratio in ratios))
    print("\nHost time of an eager call:", ", ".join(f"{name} {t:.1f}" for name, t in host.items()), "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", default=list(HUMMING_FORMATS), choices=HUMMING_FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256, 4096])
    parser.add_argument("--verbose", action="store_true", help="print each projection too")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, microseconds\n")
    for scheme in options.schemes:
        report(scheme, *measure(scheme, options.tokens, options.verbose))


if __name__ == "__main__":
    main()
