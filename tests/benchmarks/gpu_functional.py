"""`functional` beside its limits: each quantizer against a copy, and `fp8_gemm` against the layer."""

from functools import partial

import torch

import qlayers.torch as ql
from tests.benchmarks import gpu_shapes as shapes
from tests.benchmarks import peers, timing
from tests.benchmarks.gpu_compile import compile_ahead
from tests.benchmarks.gpu_results import OURS, cell, check, print_table

QUANTIZERS = {
    "fp8_per_tensor": "wfp8",
    "fp8_per_token": "wfp8",
    "fp8_per_token_group": "wfp8",
    "fp8_per_block": "wfp8",
    "int8_per_channel": "wint8",
    "mxfp8": "mxfp8",
    "mxfp6": "mxfp6",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
}  # each with a scheme that is as accurate
COPY, PLAIN = ("Copy", None), ("`fp8_gemm`", "block_wise_fp8")


def functional(results, options):
    """A quantizer's time over a copy's, on 16384x8192 values. Then `fp8_gemm`'s over the layer's."""
    x = peers.normal(*shapes.QUANTIZER_SHAPE)
    entries = {(OURS, name): partial(_quantizer_calls, name, x) for name in QUANTIZERS}
    compile_ahead(entries.values())
    entries[COPY] = lambda: [partial(torch.empty_like(x).copy_, x)] * 4
    times = results.race(entries, section="functional")
    print_table(
        "Quantizer",
        ["Over a copy"],
        {f"`{name}_quant`": [_over(times, (OURS, name), COPY)] for name in QUANTIZERS},
    )

    weight, layer, cells = peers.random_weight(*shapes.FP8_GEMM_SHAPE), (OURS, PLAIN[1]), []
    count = timing.copies(weight.numel())
    layers = {
        layer: peers.make_copies(layer, weight, count),
        PLAIN: [partial(_fp8_gemm, ql.functional.fp8_per_block_quant(weight)) for _ in range(count)],
    }
    inputs = [peers.normal(tokens, weight.shape[1]) for tokens in shapes.TABLE_TOKENS]
    compile_ahead([partial(copies[0], x) for copies in layers.values() for x in inputs])
    for x in inputs:
        expected = x.float() @ weight.float().T
        entries = {
            one: partial(peers.checked_calls, copies, one[1], [x], expected) for one, copies in layers.items()
        }
        cells.append(_over(results.race(entries, section="functional", tokens=len(x)), PLAIN, layer))
    print_table("M", shapes.TABLE_TOKENS, {"`fp8_gemm` over the layer": cells})


def _quantizer_calls(name, x):
    quantize, dequantize = (getattr(ql.functional, f"{name}_{way}") for way in ("quant", "dequant"))
    check(dequantize(*quantize(x)), x, QUANTIZERS[name])
    return [partial(quantize, x)] * 4


def _fp8_gemm(weight, x):
    return ql.functional.fp8_gemm(*ql.functional.fp8_per_token_group_quant(x), *weight)


def _over(times, one, other):
    return cell(times[one] / times[other] if one in times and other in times else None, "{:.2f}")
