"""Each CUDA GEMM under a row mapping, with tilings forced, on every way that a tile's rows can lie."""

from dataclasses import replace

import numpy as np
import pytest

from shared_kernels.cuda import backend
from shared_kernels.cuda.gemm import mapped
from shared_kernels.cuda.gemm.mma_stream import MmaStream
from shared_kernels.cuda.gemm.mma_tiles import MmaTiles
from shared_kernels.cuda.gemm.pipeline import Pipeline
from shared_kernels.cuda.gemm.wgmma import Wgmma8Bit, Wgmma16Bit, WgmmaGroups, WgmmaTokensA
from tests.kits import random
from tests.ops.harness import Block, Pair, split

pytestmark = pytest.mark.gpu

TOKENS_A = WgmmaTokensA(128, 2, 2, 3)
CASES = [
    ("bfloat16", MmaTiles(64, 2, 4, 2, 2, 3)),
    ("wint4-g128", MmaTiles(8, 2, 2, 4, 2, 3)),
    ("block-pow2", MmaTiles(32, 3, 2, 2, 2, 2)),
    ("w4a8", MmaTiles(16, 2, 4, 1, 1, 4)),
    ("w4afp8", WgmmaGroups(128, 2, 1, 3)),
    ("w4a8", WgmmaGroups(96, 2, 1, 3, halves=True)),
    ("w4a8", WgmmaGroups(16, 1, 1, 3, split=2, resident=2)),
    ("nvfp4-static", Wgmma16Bit(32, 2, 1, 3)),
    ("bfloat16", MmaStream(32, 4, 4, 2)),
    ("bfloat16", Wgmma16Bit(256, 2, 1, 3, multicast=2)),
    ("bfloat16", Wgmma16Bit(128, 3, 1, 3, multicast=2)),
    ("wint4-g128", Wgmma16Bit(16, 1, 1, 3, split=2, resident=3)),
    ("wint4-g128", Wgmma16Bit(128, 2, 2, 2)),
    ("wint4-g128", Wgmma16Bit(128, 2, 1, 3, halves=True)),
    ("wint4-g128", Wgmma16Bit(32, 4, 1, 4)),
    ("wfp8afp8", Wgmma8Bit(16, 1, 1, 4, split=2, k_groups=2)),
    ("wint8-g-1-zeros", Wgmma16Bit(96, 2, 1, 2, split=2)),
    ("wfp8afp8", Wgmma8Bit(176, 2, 1, 3)),
    ("wfp8afp8", TOKENS_A),
    ("wfp8afp8", replace(TOKENS_A, tiles=1)),
    ("wfp8afp8", replace(TOKENS_A, short_tail=True)),
    ("block_wise_fp8", replace(TOKENS_A, short_tail=True)),
    ("mxfp4-fp8", Wgmma16Bit(256, 2, 1, 2)),
    ("mxfp4-fp8", Wgmma16Bit(32, 2, 1, 3, split=2)),
    ("w8a8", Wgmma8Bit(128, 2, 1, 2)),
    ("static", TOKENS_A),
    ("block_wise_fp8", Wgmma8Bit(32, 2, 1, 3, split=2, resident=2)),
    ("block_wise_fp8", TOKENS_A),
    ("block-pow2", replace(TOKENS_A, tiles=1)),
]


@pytest.fixture(params=CASES, ids=str)
def forced(request, cuda_kit, monkeypatch):
    kind, tiling = request.param
    if isinstance(tiling, Pipeline) and cuda_kit.lib.cuda.get_device_capability() != (9, 0):
        pytest.skip("wgmma needs sm_90")
    monkeypatch.setattr(backend, "tile_width", lambda *_: tiling.tokens)
    monkeypatch.setattr(mapped, "choose_tiling", lambda *_: tiling)
    mapped._plan.cache_clear()
    yield kind, tiling
    mapped._plan.cache_clear()


def test_runs_gaps_and_few_tokens(cuda_kit, rng, forced):
    kind, tiling = forced
    tokens = 3 * tiling.tokens + 5
    order = np.arange(tokens)
    gapped = np.where(order % 3 == 1, -1, order)
    layouts = [
        (order[[0, -1]], order[1:-1]),
        (order[:17], order[17:]),
        split(rng, tokens, tiling.tokens + 16),
        (order[:0], gapped),
        (np.full(tiling.tokens, -1), order[::-1]),
    ]
    # K below one step, then several turns of the ring and a ragged step; then more tiles than SMs.
    for n, k in [(4, 24), (tiling.rows + 4, 1240), (tiling.rows + 8, 1240), (40 * tiling.rows - 4, 272)]:
        pair, x = Pair(cuda_kit, rng, kind, "bfloat16", n, k), random(rng, (tokens, k), "bfloat16")
        for lists in layouts if n < 1000 else layouts[::2]:
            pair.check(x, lists)


def test_gated_experts(cuda_kit, rng, forced):
    kind, tiling = forced
    # Gates with block scales take this kernel only in whole blocks.
    narrow_stores = [322] if isinstance(tiling, WgmmaTokensA) and "block" not in kind else []
    for inner in 320, *narrow_stores:
        block = Block(cuda_kit, rng, kind, "bfloat16", hidden=392, inner=inner)
        block.check(*block.inputs(3 * tiling.tokens + 9))
