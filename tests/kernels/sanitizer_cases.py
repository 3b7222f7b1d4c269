"""Small ragged cases of every CUDA kernel, for compute-sanitizer:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m tests.kernels.sanitizer_cases
"""

from dataclasses import replace
from unittest.mock import patch

import torch

import qlayers.torch as ql
from shared_kernels.cuda import backend
from shared_kernels.cuda.gemm import dense, mapped
from shared_kernels.cuda.gemm.mma_stream import MmaStream
from shared_kernels.cuda.gemm.wgmma import Wgmma8Bit, Wgmma16Bit, WgmmaTokensA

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
]
MAPPED = [
    ("wint8", MmaStream(16, 2, 2, 2)),
    (None, Wgmma16Bit(128, 2, 1, 2, multicast=2)),
    ("block_wise_fp8", Wgmma8Bit(32, 2, 1, 2, split=2)),
    ("wfp8afp8", TOKENS_A),
]


def floats(*shape):
    return torch.randn(shape).bfloat16().cuda()


def linear(n=150):
    return torch.nn.Linear(K, n).bfloat16().cuda()


def linears(scheme):
    layer = ql.Linear.from_float(linear(), scheme)
    yield layer.dequantized_weight()
    yield layer(floats(TOKENS, K + 1)[:, 1:])
    yield layer(floats(41, K))
    yield ql.Linear.from_float(linear(152), scheme)(floats(TOKENS, K))  # whose rows leave in wider stores


def experts(scheme):
    mot, order = ql.MoTLinear.from_float(linear(), linear(), scheme), torch.arange(TOKENS).cuda()
    yield mot(floats(TOKENS, K), order[:2], order[3:] + 1)
    options = {"use_grouped_topk": True, "num_expert_group": 3, "topk_group": 2}
    moe = ql.FusedMoE.from_float(floats(6, 2 * 72, K), floats(6, K, 72), 2, scheme, **options)
    yield moe(floats(61, K), floats(61, 6))


def main():
    for cases, run in (DENSE, linears), (MAPPED, experts):
        for scheme, tiling in cases:
            mapped._plan.cache_clear()
            with (
                patch.object(dense, "choose_tiling", return_value=tiling),
                patch.object(mapped, "choose_tiling", return_value=tiling),
                patch.object(backend, "tile_width", return_value=tiling.tokens),
            ):
                assert all(result.cpu().isfinite().all() for result in run(scheme))
            print(run.__name__, scheme, tiling, flush=True)


if __name__ == "__main__":
    main()
