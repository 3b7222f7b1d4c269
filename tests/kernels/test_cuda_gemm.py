"""Each CUDA GEMM at the edges of its pipeline, with tilings forced and any code at all."""

from dataclasses import astuple, replace
from itertools import permutations

import numpy as np
import pytest

from qlayers import get_config
from qlayers._config.config import activation_format, weight_format
from shared_kernels.backend import Matrix
from shared_kernels.cuda.backend import CudaBackend, problem_of
from shared_kernels.cuda.gemm.choice import choose_tiling
from shared_kernels.cuda.gemm.dense import plan
from shared_kernels.cuda.gemm.mma_stream import MmaStream
from shared_kernels.cuda.gemm.mma_tiles import MmaTiles
from shared_kernels.cuda.gemm.pipeline import Pipeline
from shared_kernels.cuda.gemm.wgmma import Wgmma8Bit, Wgmma16Bit, WgmmaGroups, WgmmaTokensA
from shared_kernels.dlpack import view
from shared_kernels.formats import round_up
from shared_kernels.gpu.driver import Chip
from tests import reference
from tests.checks import CONFIGS, DTYPES, assert_product, cpu_quantize
from tests.kernels.scratch import poisoned_scratch
from tests.kits import random, same_bytes

pytestmark = pytest.mark.gpu

FOR_ANY_X = [
    Wgmma16Bit(16, 1, 1, 3, resident=3),
    Wgmma16Bit(16, 2, 1, 4, split=8, resident=2),
    Wgmma16Bit(48, 3, 1, 2, split=3),
    Wgmma16Bit(128, 2, 1, 3, split=2),
    Wgmma16Bit(192, 2, 1, 2),
    Wgmma16Bit(16, 1, 1, 6, split=2, resident=2, k_groups=3),
    Wgmma16Bit(64, 1, 1, 4, k_groups=2),
    Wgmma16Bit(32, 4, 1, 3),
    Wgmma16Bit(96, 2, 1, 3, stream_k=True),
]
FOR_FLOAT_X = [
    MmaStream(2, 1, 16, 2),
    MmaStream(4, 4, 4, 3),
    MmaStream(8, 2, 2, 2),
    MmaStream(32, 4, 4, 2),
    Wgmma16Bit(64, 2, 1, 3, split=4, resident=2),
    Wgmma16Bit(128, 2, 2, 3, split=2),
    Wgmma16Bit(128, 2, 2, 3),
    Wgmma16Bit(192, 3, 1, 2),
    Wgmma16Bit(256, 2, 1, 2),
    Wgmma16Bit(256, 2, 1, 2, stream_k=True),
    Wgmma16Bit(128, 2, 1, 3, multicast=2, halves=True),
    Wgmma16Bit(256, 2, 1, 2, multicast=2, stream_k=True),
]
TOKENS_A = WgmmaTokensA(128, 2, 2, 3)
SHORT_TAIL = replace(TOKENS_A, short_tail=True)
TILED = [
    MmaTiles(8, 1, 1, 8, 8, 2),
    MmaTiles(16, 3, 1, 4, 4, 3),
    MmaTiles(64, 4, 4, 2, 2, 2),
    MmaTiles(128, 2, 3, 1, 1, 3),
]
W4A8 = [
    WgmmaGroups(16, 1, 1, 3, split=4, resident=3),
    WgmmaGroups(48, 3, 1, 2),
    WgmmaGroups(128, 2, 1, 3, multicast=2),
]
PAIRS = CONFIGS | {
    "w4afp8-groups": get_config("wint4", group_size=32, symmetric=False, activations="fp8_per_group"),
    "w4afp8-channels": get_config("wint4", group_size=-1, symmetric=False, activations="fp8_per_tensor"),
    "w4a8-g64": get_config("wint4", group_size=64, symmetric=False, activations="int8"),
    "mxfp4-int8": get_config("mxfp4", activations="int8"),
    "mxfp4-fp8-groups": get_config("mxfp4", activations="fp8_per_group"),
    "wint8-g64-fp8": get_config("wint8", group_size=64, symmetric=False, activations="fp8_per_group"),
    "nvfp4-fp8-groups": get_config("nvfp4", activations="fp8_per_group"),
    "wint8-fp8": get_config("wint8", activations="fp8"),
}
FOUR_BIT_PAIRS = "w4afp8", "w4a8", "mxfp4-fp8", "w4afp8-groups", "w4afp8-channels", "w4a8-g64", "mxfp4-int8"
AS_SM_80 = [
    *(
        (name, DTYPES[i % 3], TILED[i % 4])
        for i, name in enumerate(
            [
                "block_wise_fp8",
                "block-pow2",
                "w4afp8-groups",
                "tensor_wise_fp8",
                "nvfp4-a4",
                "mxfp4-fp8-groups",
                "mxfp4-int8",
            ]
        )
    ),
    *(
        (name, "float16", MmaStream(4, 2, 4, 2))
        for name in ("block_wise_fp8", "wfp8afp8", "mxfp4-fp8-groups")
    ),
]
CASES = [
    *(("wint4-g128", "bfloat16", tiling) for tiling in TILED),
    ("wint4-g128", "float16", TILED[2]),
    ("wint8-g32", "bfloat16", TILED[1]),
    *(
        (name, DTYPES[i % 2], TILED[i % 3])
        for i, name in enumerate(
            ["nvfp4", "nvfp4", "mxfp6", "wint8-g32-zeros", "wint4-g-1-zeros", "block-a16", "mxfp4", "wfp8"]
        )
    ),
    *(
        (name, DTYPES[i % 3], TILED[i % 4])
        for i, name in enumerate(
            [*FOUR_BIT_PAIRS, "w8a8", "wfp8afp8", "block_wise_fp8", "block-pow2", "w8a8"]
        )
    ),
    *((name, DTYPES[i % 3], FOR_FLOAT_X[i % 3]) for i, name in enumerate(FOUR_BIT_PAIRS)),
    *(("w4afp8", "bfloat16", tiling) for tiling in W4A8[1:]),
    *((name, DTYPES[i % 3], W4A8[i % 3]) for i, name in enumerate(FOUR_BIT_PAIRS)),
    *(
        (name, dtype, WgmmaGroups(96, 2, 1, 3))
        for name in ("wint8-g64-fp8", "nvfp4-fp8-groups")
        for dtype in DTYPES[:2]
    ),
    *((name, "float16", tiling) for name in ("wint8-fp8", "nvfp4-a4") for tiling in FOR_ANY_X[2:4]),
    *(("wint4-g128", "bfloat16", tiling) for tiling in FOR_ANY_X + FOR_FLOAT_X),
    *(("wint8-g-1-zeros", "float16", tiling) for tiling in FOR_ANY_X + FOR_FLOAT_X),
    *(
        (name, "bfloat16", Wgmma8Bit(*astuple(tiling)))
        for name in ("block-pow2", "wfp8afp8", "w8a8")
        for tiling in FOR_ANY_X
    ),
    *(
        (name, "bfloat16", Wgmma8Bit(16, 1, 1, 9, split=2, resident=2))
        for name in ("block_wise_fp8", "wfp8afp8")
    ),
    *(
        (name, "bfloat16", replace(TOKENS_A, tiles=tiles, multicast=multicast))
        for name in ("block_wise_fp8", "wfp8afp8")
        for tiles, multicast in [(1, 2), (2, 1), (2, 2)]
    ),
    ("block-pow2", "float16", replace(TOKENS_A, tiles=1, stages=2)),
    ("block_wise_fp8", "bfloat16", replace(TOKENS_A, tiles=1, multicast=2, stream_k=True)),
    ("wfp8afp8", "bfloat16", replace(TOKENS_A, stream_k=True)),
    ("w4afp8", "bfloat16", WgmmaGroups(96, 2, 1, 3, stream_k=True)),
    ("w4afp8-groups", "float16", WgmmaGroups(96, 2, 1, 3, stream_k=True)),
    ("w4afp8", "bfloat16", WgmmaGroups(128, 2, 1, 3, halves=True)),
    ("w4afp8-groups", "float16", WgmmaGroups(96, 2, 1, 3, halves=True)),
    ("wint8-fp8", "bfloat16", Wgmma16Bit(128, 2, 1, 3, halves=True)),
    ("mxfp4-fp8", "bfloat16", Wgmma16Bit(256, 2, 1, 2, multicast=2, stream_k=True)),
    ("mxfp4-fp8", "float16", Wgmma16Bit(16, 1, 1, 6, split=2, resident=2, k_groups=3)),
    ("wfp8afp8", "bfloat16", SHORT_TAIL),
    ("block_wise_fp8", "float16", replace(SHORT_TAIL, multicast=2)),
    ("block_wise_fp8", "float16", MmaStream(4, 2, 4, 2)),
    ("w8a8", "bfloat16", MmaStream(1, 1, 16, 3)),
    ("tensor_wise_fp8", "float16", replace(TOKENS_A, multicast=2)),
    ("wfp8afp8", "float32", replace(TOKENS_A, tiles=1)),
    ("wint4-g128", "bfloat16", Wgmma16Bit(176, 2, 1, 3, multicast=2)),
    *(
        (name, dtype, tiling)
        for name in ("mxfp4", "nvfp4")
        for dtype in DTYPES[:2]
        for tiling in FOR_FLOAT_X[1::3]
    ),
]


def check(kit, rng, config, dtype, n, k, tokens, tiling_for, x_config=None):
    backend, framework = CudaBackend(0), kit.framework
    format, x_format = weight_format(config, dtype), activation_format(x_config or config)
    matrix, chip = Matrix(format, n, k, x_format), backend.device.chip
    problem = problem_of(chip, matrix, x_format or dtype, dtype)
    decoded = None if problem else backend.x_values(matrix, x_format, dtype)
    problem = problem or problem_of(chip, matrix, decoded, dtype)
    tiling = tiling_for(problem)
    if isinstance(tiling, Pipeline) and chip.capability != 90:
        pytest.skip("wgmma needs sm_90")

    matrices = reference.random_planes(format, n, k, rng)
    x, bias = random(rng, (tokens, k), dtype), random(rng, n, dtype)
    tensors, x_tensor, bias_tensor = matrices.map(kit.tensor), kit.tensor(x), kit.tensor(bias)
    scales = 0, 0
    if x_format:
        quantized, stride = cpu_quantize(x_format, x), round_up(tokens, 16)
        x, x_tensor = reference.dequantize(x_format, quantized, k), kit.tensor(quantized.codes)
        factors = quantized.scales if quantized.outer is None else quantized.outer.reshape(1, 1)
        columns = kit.tensor(np.pad(factors.T, [(0, 0), (0, stride - len(factors))]))
        scales = columns.data_ptr(), stride
        if decoded:
            ones = (
                {"scales": np.ones_like(factors)}
                if quantized.outer is None
                else {"outer": np.ones(1, "float32")}
            )
            unscaled = (
                x
                if isinstance(decoded, str)
                else reference.dequantize(x_format, quantized._replace(**ones), k)
            )
            x_tensor = kit.tensor(unscaled.astype(reference.dtype(problem.dtype)))

    device = framework.device(x_tensor)
    packed = framework.empty((backend.prepack.size(matrix),), "uint8", device)
    backend.prepack.pack(matrix, tensors.map(view), view(packed), 0)
    unpacked = format.tensor_specs(n, k).map(lambda spec: framework.empty(*spec, device))
    backend.prepack.unpack(matrix, view(packed), unpacked.map(view), 0)
    assert all(map(same_bytes, unpacked.map(kit.array).present(), matrices.present()))

    launch, scratch = plan(backend.device, problem, tokens, tiling), poisoned_scratch(kit.tensor)
    # The first call leaves other sums in any scratch.
    for operand in x_tensor.view(kit.lib.uint8).flip(0), x_tensor:
        y = framework.empty((tokens + 2, n), dtype, device)
        operands = packed.data_ptr(), operand.data_ptr(), k, bias_tensor.data_ptr(), y[1].data_ptr()
        launch(scratch, *operands, 0, *scales, (0, 0, 0.0))
    y = kit.array(y)
    assert np.isnan(y[[0, -1]]).all(), "wrote outside y"
    is_free = format.element.is_integer and not (format.zero_point or x_format) and dtype == "bfloat16"
    rounded = isinstance(tiling, Wgmma16Bit) or (isinstance(tiling, MmaTiles) and is_free)
    rounded &= format.block[1] != -1
    weight = reference.dequantize(format, matrices, k)
    assert_product(y[1:-1], x, weight, bias, rounded, fp8_sums=problem.operand == "e4m3")
    return y[1:-1]


@pytest.mark.parametrize("name, dtype, tiling", CASES, ids=str)
def test_pipeline_edges(cuda_kit, rng, name, dtype, tiling):
    check_edges(cuda_kit, rng, PAIRS[name], dtype, tiling)


@pytest.mark.parametrize("name, dtype, tiling", AS_SM_80, ids=str)
def test_quantized_x_on_the_tensor_cores_of_sm_80(cuda_kit, rng, monkeypatch, name, dtype, tiling):
    monkeypatch.setenv("QLAYERS_CUDA_ARCH", "80")
    check_edges(cuda_kit, rng, PAIRS[name], dtype, tiling)


def check_edges(kit, rng, config, dtype, tiling):
    # K below one step, around one turn of the ring, and several turns; then more tiles than SMs.
    for n, k, tokens in [
        (2, 16, 1),
        (tiling.rows + 3, 400, tiling.tokens),
        (tiling.rows + 24, 656, 2 * tiling.tokens + 9),
        (3 * tiling.rows - 2, 7008, tiling.tokens + 1),
        (140 * tiling.rows * getattr(tiling, "resident", 1) + 6, 272, min(tiling.tokens, 20)),
        (4400, 144, 9 * tiling.tokens - 1),
    ]:
        check(kit, rng, config, dtype, n, k, tokens, lambda _: tiling)


@pytest.mark.parametrize(
    "name, few, many",
    [
        ("wint4-g128", Wgmma16Bit(16, 1, 1, 3, split=2), Wgmma16Bit(128, 2, 1, 3, halves=True)),
        ("w4afp8", WgmmaGroups(16, 1, 1, 3, split=2), WgmmaGroups(128, 2, 1, 3, halves=True)),
        ("block_wise_fp8", Wgmma8Bit(16, 1, 1, 3), TOKENS_A),
        ("wfp8afp8", Wgmma8Bit(16, 1, 1, 3), TOKENS_A),
        ("mxfp4-fp8", Wgmma16Bit(16, 1, 1, 3, split=2), Wgmma16Bit(128, 2, 1, 3, halves=True)),
        ("w4afp8-channels", WgmmaGroups(16, 1, 1, 3, split=2), WgmmaGroups(128, 2, 1, 3, halves=True)),
        ("wfp8afp8", Wgmma8Bit(16, 1, 1, 3), SHORT_TAIL),
    ],
    ids=str,
)
def test_tilings_that_batch_invariance_mixes_give_the_same_bits(cuda_kit, name, few, many):
    n, k = (68 * many.rows, 400) if many.short_tail else (296, 1424)

    def result(tiling):
        return check(cuda_kit, np.random.default_rng(0), PAIRS[name], "bfloat16", n, k, 150, lambda _: tiling)

    assert same_bytes(result(few), result(many))


@pytest.mark.parametrize("way", [{}, {"stream_k": True}, {"halves": True}], ids=str)
def test_more_rounds_than_a_warp_has_lanes(cuda_kit, rng, way):
    tiling = Wgmma16Bit(16, 1, 1, 3, **way)
    check(cuda_kit, rng, CONFIGS["wint4-g128"], "bfloat16", 67 * 64, 272, 70 * 16, lambda _: tiling)


@pytest.mark.parametrize("tiles", [1, 2])
@pytest.mark.parametrize("names", [*permutations(["block_wise_fp8", "wfp8afp8"])], ids="-by-".join)
def test_weights_and_tokens_scaled_at_different_grains(cuda_kit, rng, names, tiles):
    (config, x_config), tiling = map(CONFIGS.get, names), replace(TOKENS_A, tiles=tiles, multicast=2)
    check(cuda_kit, rng, config, "bfloat16", 296, 656, 300, lambda _: tiling, x_config)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [7, 100])
@pytest.mark.parametrize("name", ["wint4-g32-zeros", "wint8-g-1", "block-a16", "nvfp4"])
def test_tilings_chosen_for_ampere(cuda_kit, rng, name, dtype, tokens):
    ampere = Chip(86, 84, 101376)
    check(cuda_kit, rng, CONFIGS[name], dtype, 1001, 1160, tokens, lambda p: choose_tiling(ampere, p, tokens))
