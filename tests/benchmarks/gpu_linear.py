"""Times the public layer beside its peers: python -m tests.benchmarks.gpu_linear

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
# Humming's weight and input configs for each scheme.
HUMMING = {
    "wint4": ({"dtype": "int4", "group_size": 128}, None),
    "wint8": ({"dtype": "int8"}, None),
    "mxfp4": ({"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}, None),
    "block_wise_fp8": (
        {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128, "scale_type": "block"},
        {"dtype": "float8e4m3", "group_size": 128},
    ),
    "wfp8afp8": ({"dtype": "float8e4m3"}, {"dtype": "float8e4m3"}),
}


def humming_layer(linear, scheme):
    (n, k), (weights, inputs) = linear.weight.shape, copy.deepcopy(HUMMING[scheme])
    layer = HummingLayer(
        shape_n=n, shape_k=k, weight_config=weights, input_config=inputs, torch_dtype=linear.weight.dtype
    ).cuda()
    layer.load_from_unquantized(linear.weight.data)
    layer.transform()
    return layer


def scaled_mm_layer(linear, scheme):
    """torch._scaled_mm, fed by our quantizer."""
    codes, scales = ql.quantize(linear.weight, scheme).state_dict().values()
    quantize = ql.functional.fp8_per_token_quant
    if scheme == "block_wise_fp8":
        quantize = partial(ql.functional.fp8_per_token_group_quant, group_size=128, column_major_scales=True)

    def multiply(x):
        x_codes, x_scales = quantize(x)
        return torch._scaled_mm(x_codes, codes.T, x_scales, scales.T, out_dtype=x.dtype)

    return multiply


def contenders(scheme, n, k):
    linear = torch.nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    linear.weight.normal_(std=0.02)
    count = copies(ql.quantize(linear.weight, scheme).nbytes)
    layers = {
        "qlayers": [ql.Linear.from_float(linear, scheme) for _ in range(count)],
        "Humming": [humming_layer(linear, scheme) for _ in range(count)],
        "cuBLAS bf16": [copy.deepcopy(linear) for _ in range(copies(2 * n * k))],
    }
    if ql.get_config(scheme).activations:
        layers["`torch._scaled_mm`"] = [scaled_mm_layer(linear, scheme) for _ in range(count)]
    return layers, linear


def measure(scheme, token_counts, verbose):
    totals, host = defaultdict(Counter), {}
    for n, k in SHAPES:
        layers, linear = contenders(scheme, n, k)
        for tokens in token_counts:
            x = torch.randn(tokens, k, device="cuda", dtype=torch.bfloat16)
            expected, times = linear(x).float(), {}
            for name, many in layers.items():
                if scheme == "block_wise_fp8" and "scaled_mm" in name and tokens % 4:
                    continue  # it refuses these
                assert (many[0](x) - expected).norm() < 0.15 * expected.norm(), f"{name} is wrong"
                times[name] = gpu_microseconds([partial(one, x) for one in many])
            totals[tokens].update(times)
            if verbose:
                print(f"{scheme} N={n} K={k} M={tokens}:", *(f"{name} {t:.1f}" for name, t in times.items()))
        x = torch.randn(4, k, device="cuda", dtype=torch.bfloat16)
        host = host or {name: host_microseconds(partial(many[0], x)) for name, many in layers.items()}
    return totals, host


def report(scheme, totals, host):
    def row(title, cells):
        print(f"| {title} | {' | '.join(cells)} |")

    def ratio(times):
        return min(time for name, time in times.items() if name != "qlayers") / times["qlayers"]

    row(f"`{scheme}`, M", map(str, totals))
    print("|---" * (len(totals) + 1) + "|")
    for name in host:
        row(name, (f"{times[name]:.1f}" if name in times else "refuses" for times in totals.values()))
    row("Fastest peer over qlayers", (f"**{ratio(times):.2f}**" for times in totals.values()))
    print("\nHost time of an eager call:", ", ".join(f"{name} {t:.1f}" for name, t in host.items()), "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", default=list(HUMMING), choices=HUMMING)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256, 4096])
    parser.add_argument("--verbose", action="store_true", help="print each projection too")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, microseconds\n")
    for scheme in options.schemes:
        report(scheme, *measure(scheme, options.tokens, options.verbose))


if __name__ == "__main__":
    main()
