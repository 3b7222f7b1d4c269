"""Humming's layers, with the kernels that its own heuristics choose.

Left alone, it compiles a kernel for every range of token counts: some thirty for each shape. Here it is
handed its own choice for the count at hand, so that it compiles only what gets timed.
"""

import copy
import json
from functools import cache, partial

import torch
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config

# Humming's weight and input configs for each of our schemes.
FORMATS = {
    "wint4": ({"dtype": "int4", "group_size": 128}, {}),
    "wint8": ({"dtype": "int8"}, {}),
    "mxfp4": ({"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}, {}),
    "block_wise_fp8": (
        {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128, "scale_type": "block"},
        {"dtype": "float8e4m3", "group_size": 128},
    ),
    "wint4+fp8": ({"dtype": "int4", "group_size": 128}, {"dtype": "float8e4m3"}),
    "wfp8afp8": ({"dtype": "float8e4m3"}, {"dtype": "float8e4m3"}),
}


def prepared_layer(weight, scheme):
    """From a weight of shape [N, K] or [experts, N, K]."""
    (*experts, n, k), (weights, inputs) = weight.shape, copy.deepcopy(FORMATS[scheme])
    with weight.device:
        layer = HummingLayer(
            n, k, weights, inputs, num_experts=experts[0] if experts else None, torch_dtype=weight.dtype
        )
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def sampled_rows(rows):
    """Humming's table holds its choice at these row counts, and serves a count from the next one up."""
    if rows <= 8:
        return 1 << (rows - 1).bit_length()
    step = next(
        step for above, step in ((16384, 128), (4096, 64), (2048, 32), (1024, 16), (0, 8)) if rows > above
    )
    return -(-rows // step) * step


@cache
def tuning(layer_config, rows, layout="dense"):
    return json.dumps(get_heuristics_config(layer_config, sampled_rows(rows), gemm_type=layout))


class HummingLinear(torch.nn.Module):
    def __init__(self, weight, scheme):
        super().__init__()
        self.layer, self.tunings = prepared_layer(weight, scheme), {}

    def forward(self, x):
        tokens = x.shape[0]
        if tokens not in self.tunings:
            self.tunings[tokens] = tuning(self.layer.humming_config, tokens)
        return self.layer.forward(x, tuning_config=self.tunings[tokens])


def expert_product(layer, layout, ids, top_k=1):
    """One MoE GEMM, as a function of its input, for the experts `ids` of shape [tokens, top k].

    Rows are sorted by expert in the "grouped_contiguous" layout. In the "indexed" one they are in the order
    of `ids`, and each row of the input serves `top_k` of them.
    """
    config = tuning(layer.humming_config, ids.numel(), layout)
    tile_rows = json.loads(config)["block_shape"][0]
    _, offsets, sorted_ids, tile_experts, padded_rows = generate_moe_tensors(
        ids.int(), layer.num_experts, layout, tile_rows
    )
    return partial(
        layer,
        expert_layout=offsets,
        sorted_ids=sorted_ids,
        expert_ids=tile_experts,
        num_tokens_padded=padded_rows,
        top_k=top_k,
        compute_config=json.dumps({"gemm_type": layout}),
        tuning_config=config,
    )
