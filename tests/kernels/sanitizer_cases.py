"""Small ragged cases of every CUDA kernel, for compute-sanitizer:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m tests.kernels.sanitizer_cases
"""

import os
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

import qlayers.torch as ql
from qlayers._engines.engine import Norm
from qlayers.cli.options import parse_scheme
from shared_kernels.cuda import backend
from shared_kernels.cuda.gemm import dense, floor, mapped
from shared_kernels.cuda.gemm.choice import choose_tiling
from shared_kernels.cuda.gemm.mma_stream import MmaStream
from shared_kernels.cuda.gemm.mma_tiles import MmaTiles
from shared_kernels.cuda.gemm.wgmma import Wgmma8Bit, Wgmma16Bit, WgmmaGroups, WgmmaTokensA
from shared_kernels.epilogue import Gate

K, TOKENS = 600, 267
TOKENS_A = WgmmaTokensA(128, 2, 2, 2)
# Rings of two stages, so that every stage is refilled.
DENSE = [
    ("nvfp4", MmaStream(4, 2, 2, 2)),
    ("wint4", Wgmma16Bit(32, 2, 1, 2, split=2)),
    ("mxfp4", Wgmma16Bit(128, 2, 1, 2, multicast=2)),
    ("tensor_wise_fp8", Wgmma8Bit(32, 1, 1, 2)),
    ("wfp8afp8", Wgmma8Bit(16, 1, 1, 4)),
    ("w8a8", Wgmma8Bit(48, 2, 1, 2, split=2)),
    ("block_wise_fp8", TOKENS_A),
    ("block_wise_fp8", replace(TOKENS_A, tiles=1, multicast=2)),
    ("wfp8afp8", replace(TOKENS_A, multicast=2)),
    ("wint4+fp8", MmaStream(4, 2, 2, 2)),
    ("wint4+fp8", WgmmaGroups(32, 2, 1, 2, split=2)),
    ("nvfp4+nvfp4", Wgmma16Bit(32, 2, 1, 2)),
    ("wint4+int8", MmaTiles(32, 2, 2, 2, 2, 2)),
    ("wint4", Wgmma16Bit(16, 1, 1, 4, split=2, k_groups=2)),
    ("wfp8afp8", Wgmma8Bit(64, 1, 1, 4, k_groups=2)),
    ("wint4", Wgmma16Bit(128, 2, 1, 2, split=2)),  # whose sums overwrite the ring
    ("wint4", Wgmma16Bit(96, 2, 1, 2, stream_k=True)),
    ("block_wise_fp8", replace(TOKENS_A, multicast=2, stream_k=True)),
    ("wint8", Wgmma16Bit(32, 2, 1, 2, halves=True)),
    ("wint4+fp8", WgmmaGroups(32, 2, 1, 2, halves=True)),
    ("mxfp4+fp8", Wgmma16Bit(256, 2, 1, 2, multicast=2, stream_k=True)),
]
# The many tokens of these take the floor.
AS_SM_80 = [("wint4", MmaTiles(16, 3, 1, 4, 2, 2)), ("block_wise_fp8", MmaTiles(64, 2, 2, 2, 1, 2))]
PLAIN = [Wgmma8Bit(32, 2, 1, 2, split=2), replace(TOKENS_A, multicast=2), MmaTiles(32, 2, 2, 2, 2, 2)]
# Each takes a gate and a residual, and MmaStream a norm too.
FUSED = [
    ("wint4", MmaStream(4, 2, 2, 2)),
    ("nvfp4", MmaStream(2, 4, 4, 3)),
    ("wint4", Wgmma16Bit(48, 2, 1, 2, split=4)),
    ("mxfp4", Wgmma16Bit(64, 2, 2, 2)),
    ("wfp8afp8", Wgmma8Bit(32, 1, 1, 2)),
    ("wint4+fp8", WgmmaGroups(32, 2, 1, 2, split=2)),
]
MAPPED = [
    ("wint8", MmaStream(16, 2, 2, 2)),
    (None, Wgmma16Bit(128, 2, 1, 2, multicast=2)),
    ("block_wise_fp8", Wgmma8Bit(32, 2, 1, 2, split=2)),
    ("wfp8afp8", TOKENS_A),
    ("wint4", MmaTiles(16, 2, 2, 2, 1, 2)),
    ("wint4+fp8", WgmmaGroups(32, 2, 1, 2)),
]


def floats(*shape):
    return torch.randn(shape).bfloat16().cuda()


def linear(n=150):
    return torch.nn.Linear(K, n).bfloat16().cuda()


def linears(scheme):
    layer = ql.Linear.from_float(linear(), scheme)
    yield layer.dequantized_weight()
    yield layer(floats(TOKENS, K + 1)[:, 1:])
    # 3 tokens are quantized by one block, and 2 by the product. A repeated call takes the shortcut.
    yield from (layer(floats(tokens, K)) for tokens in (41, 41, 3, 3, 2, 2))
    yield ql.Linear.from_float(linear(152), scheme)(floats(TOKENS, K))  # whose rows leave in wider stores


def sparse_last_round(scheme):
    blocks = torch.cuda.get_device_properties(0).multi_processor_count + 2
    yield ql.Linear.from_float(linear(blocks * TOKENS_A.rows - 8), scheme)(floats(41, K))


def fused_steps(scheme):
    down = torch.nn.Linear(75, 150).bfloat16().cuda()
    mlp = ql.GatedMLP.from_float(linear(75), linear(75), down, scheme)
    yield mlp(floats(41, K), residual=floats(41, 150))
    for n in 150, 151:
        layer = ql.Linear.from_float(linear(n), scheme)
        yield from (layer(floats(tokens, K), residual=floats(tokens, n)) for tokens in (41, 3, 3))
    for weight, gate in (layer._weight, None), (mlp.gate_up_proj._weight, Gate()):
        yield weight._normed_linear(floats(3, K), None, Norm(floats(K), 1e-6), gate)


def experts(scheme):
    mot, order = ql.MoTLinear.from_float(linear(), linear(), scheme), torch.arange(TOKENS).cuda()
    yield mot(floats(TOKENS, K), order[:2], order[3:] + 1)
    options = {"use_grouped_topk": True, "num_expert_group": 3, "topk_group": 2}
    moe = ql.FusedMoE.from_float(floats(6, 2 * 72, K), floats(6, K, 72), 2, scheme, **options)
    for tokens in 19, 61, 301:  # routed in the launch that groups, ahead of it, and in several blocks
        yield moe(floats(tokens, K), floats(tokens, 6))


def plain_weights(_):
    a = ql.functional.fp8_per_token_group_quant(floats(TOKENS, K + 8))
    yield ql.functional.fp8_gemm(*a, *ql.functional.fp8_per_block_quant(floats(144, K + 8)))


def forced(tiling, chip, problem, tokens):
    """Only one kernel quantizes x itself."""
    return choose_tiling(chip, problem, tokens) if problem.quantizes else tiling


def main():
    groups = [
        (DENSE, linears, ""),
        ([("wfp8afp8", replace(TOKENS_A, short_tail=True))], sparse_last_round, ""),
        (AS_SM_80, linears, "80"),
        ([(None, tiling) for tiling in PLAIN], plain_weights, ""),
        (FUSED, fused_steps, ""),
        (MAPPED, experts, ""),
    ]
    for cases, run, architecture in groups:
        for scheme, tiling in cases:
            mapped._plan.cache_clear()
            dense._launches.cache_clear()
            with (
                patch.dict(os.environ, QLAYERS_CUDA_ARCH=architecture),
                patch.object(dense, "choose_tiling", partial(forced, tiling)),
                patch.object(mapped, "choose_tiling", return_value=tiling),
                patch.object(backend, "tile_width", return_value=tiling.tokens),
                patch.object(floor, "floor_tokens", return_value=TOKENS),
            ):
                assert all(result.cpu().isfinite().all() for result in run(scheme and parse_scheme(scheme)))
            print(run.__name__, scheme, tiling, flush=True)


if __name__ == "__main__":
    main()
