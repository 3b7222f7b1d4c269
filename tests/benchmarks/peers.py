"""The linear layers that are compared: ours and its peers, each made from the same float weight."""

import copy
import os
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import torch

import qlayers.torch as ql
from qlayers.cli.options import parse_scheme
from tests.benchmarks.bundle import cutlass, deepgemm, marlin
from tests.benchmarks.gpu_compile import compile_ahead
from tests.benchmarks.gpu_results import OURS, check
from tests.benchmarks.peers_humming import HummingLinear
from tests.benchmarks.timing import DEVICE

CUBLAS = "cuBLAS", None
INVARIANT = "qlayers, batch-invariant"


def normal(*shape, dtype=torch.bfloat16, std=1.0):
    return torch.empty(shape, device=DEVICE, dtype=dtype).normal_(std=std)


def random_weight(*shape, dtype=torch.bfloat16):
    return normal(*shape, dtype=dtype, std=0.02)


def float_linear(weight, scheme=None):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear


def our_linear(weight, scheme):
    return ql.Linear.from_float(float_linear(weight), parse_scheme(scheme))


class ScaledMmLinear(torch.nn.Module):
    """`torch._scaled_mm`, fed by our quantizer."""

    def __init__(self, weight, scheme):
        super().__init__()
        self.codes, self.scales = ql.quantize(weight, scheme).state_dict().values()
        self.by_block = scheme == "block_wise_fp8"

    def forward(self, x):
        if not self.by_block:
            codes, scales = ql.functional.fp8_per_token_quant(x)
        elif x.shape[0] % 4:
            raise ValueError("with block scales, it takes tokens only in multiples of 4")
        else:
            codes, scales = ql.functional.fp8_per_token_group_quant(
                x, group_size=128, column_major_scales=True
            )
        return torch._scaled_mm(codes, self.codes.T, scales, self.scales.T, out_dtype=x.dtype)


_MAKERS = {
    OURS: our_linear,
    "Humming": HummingLinear,
    "cuBLAS": float_linear,
    "torch._scaled_mm": ScaledMmLinear,
}


# These make their own copies.
_BUNDLED = {
    ("Marlin", "wint4"): marlin.marlin,
    ("Marlin", "wint8"): marlin.marlin_w8,
    ("Marlin", "mxfp4"): marlin.marlin_mxfp4,
    ("Machete", "wint4"): cutlass.machete,
    ("Machete", "wint8"): cutlass.machete_w8,
    ("DeepGEMM", "block_wise_fp8"): deepgemm.deepgemm,
    ("CUTLASS", "block_wise_fp8"): cutlass.cutlass_block_fp8,
    ("CUTLASS", "wfp8afp8"): cutlass.cutlass_fp8,
}


def peers_of(scheme, bundled=False):
    fp8 = [("torch._scaled_mm", scheme)] if ql.get_config(scheme).activations else []
    return [("Humming", scheme), *(one for one in _BUNDLED if bundled and one[1] == scheme), CUBLAS, *fp8]


def contenders_of(schemes, bundled=False):
    every = (one for scheme in schemes for one in [(OURS, scheme), *peers_of(scheme, bundled)])
    return list(dict.fromkeys(every))


def title(contender):
    return {"cuBLAS": "cuBLAS bf16", "torch._scaled_mm": "`torch._scaled_mm`"}.get(contender[0], contender[0])


def make_linear(contender, weight):
    return make_copies(contender, weight, 1)[0]


def make_copies(contender, weight, count):
    if contender in _BUNDLED:
        return _BUNDLED[contender](weight, count)
    name, scheme = contender
    if name == INVARIANT:
        with patch.dict(os.environ, QLAYERS_BATCH_INVARIANT="1"):
            return make_copies((OURS, scheme), weight, count)
    layer = _MAKERS[name](weight, scheme)
    return [layer, *(copy.deepcopy(layer) for _ in range(count - 1))]


def check_linear(layer, scheme, x, weight):
    check(layer(x), x @ weight.T, scheme)


def checked_calls(layers, scheme, inputs, expected):
    """A call of each copy of a layer."""
    calls = [partial(layer, *inputs) for layer in layers]
    for call in calls[:-1]:
        call()  # a first call may do work that a graph must not hold
    check(calls[-1](), expected, scheme)
    return calls


def compile_linears(contenders, weights, token_counts):
    def run(contender, weight):
        layer = make_linear(contender, weight)
        for tokens in token_counts:
            with suppress(ValueError):  # a token count that it refuses
                layer(weight.new_zeros(tokens, weight.shape[1]))

    # The bundle's tuning captures graphs, which other threads would spoil.
    compiled = [contender for contender in contenders if contender not in _BUNDLED]
    compile_ahead([partial(run, contender, weight) for weight in weights for contender in compiled])
