"""The CUDA GEMM that quantizes few tokens itself."""

from dataclasses import replace

import numpy as np
import pytest

from shared_kernels.cuda.gemm.choice import choose_tiling
from shared_kernels.cuda.gemm.mma_stream import MmaStream, quantizing_tokens
from shared_kernels.formats import ceil_div
from shared_kernels.gpu.launcher import Kernel
from tests import reference
from tests.checks import CONFIGS, assert_layer, assert_product, cpu_quantize
from tests.fusion.standins import normed, unambiguous
from tests.kernels.test_cuda_compile import CHIPS, assert_compiles, problem_for
from tests.kernels.test_cuda_fused import Product
from tests.kits import random, same_bytes

NAMES = "block_wise_fp8", "wfp8afp8", "tensor_wise_fp8", "static", "w8a8", "w4afp8", "w4a8"
SHAPES = [
    (MmaStream(1, 2, 16, 3), 14344),  # with steps that only some warps have
    (MmaStream(2, 1, 8, 2), 1160),
    (MmaStream(4, 2, 4, 2), 24),  # with warps that have none
]


def keeping_x(tiling, k):
    return replace(tiling, kept_steps=ceil_div(k, 128 * tiling.warps))


def by_separate_quantizer(product, tiling, x, static):
    quantized = cpu_quantize(product.x_format, x, **({} if static is None else {"scales": static}))
    y = product(
        tiling, quantized.codes, np.pad(quantized.scales.T, [(0, 0), (0, -len(quantized.scales) % 16)])
    )
    return y, reference.dequantize(product.x_format, quantized, x.shape[1])


def static_scale(name):
    return np.full((1, 1), CONFIGS[name].input_scale, np.float32) if name == "static" else None


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("tiling, k", SHAPES, ids=str)
def test_it_has_the_bits_of_a_separate_quantizer(cuda_kit, rng, name, dtype, tiling, k):
    static = static_scale(name)
    for n, sizes in (3, [1]), (133 * tiling.rows + 5, [3, 0, 1e-4, 1][: tiling.tokens]):
        product = Product(cuda_kit, rng, name, dtype, n, k)
        x = (random(rng, (len(sizes), k)) * np.float32(sizes)[:, None]).astype(dtype)
        x[0, :8] = 0
        y, values = by_separate_quantizer(product, tiling, x, static)
        assert_product(y, values, product.weight, product.bias, False, product.problem.operand == "e4m3")
        assert same_bytes(product(keeping_x(tiling, k), x, static, quantizes=True), y)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38, 1e-38])
def test_extreme_values_spread_no_further_than_there(cuda_kit, rng, name, value):
    product, tiling, static = (
        Product(cuda_kit, rng, name, "bfloat16", 40, 400),
        SHAPES[2][0],
        static_scale(name),
    )
    x = random(rng, (3, 400), "bfloat16")
    x[1, 128:256] = 0
    x[1, 130] = value
    expected, _ = by_separate_quantizer(product, tiling, x, static)
    y = product(keeping_x(tiling, 400), x, static, quantizes=True)
    np.testing.assert_array_equal(np.float32(y), np.float32(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("name, dtype", [("block_wise_fp8", "bfloat16"), ("w4a8", "float16")])
def test_a_norm_can_come_first(cuda_kit, rng, name, dtype):
    product, tiling = Product(cuda_kit, rng, name, dtype, 150, 1160), keeping_x(*SHAPES[1])
    x = random(rng, (2, 1160), dtype, 30)
    gain = unambiguous(x, random(rng, 1160, dtype), 1e-6)
    expected, _ = by_separate_quantizer(product, SHAPES[1][0], normed(x, gain, 1e-6), None)
    assert same_bytes(product(tiling, x, gain=gain, eps=1e-6, quantizes=True), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_layer_takes_one_launch_for_few_tokens(cuda_kit, rng, monkeypatch, name):
    layer = cuda_kit.layer(random(rng, (200, 1160), "bfloat16", 0.03), CONFIGS[name])
    x = random(rng, (2, 1160), "bfloat16")
    y, launched, launch = assert_layer(cuda_kit, layer, x), [], Kernel.__call__
    monkeypatch.setattr(
        Kernel, "__call__", lambda kernel, *rest: (launched.append(kernel._name), launch(kernel, *rest))
    )
    assert same_bytes(cuda_kit.array(layer(cuda_kit.tensor(x))), y) and launched == ["gemm_mma_stream"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("chip", CHIPS[1:3], ids=["sm_89", "sm_90"])
def test_it_compiles(chip, name):
    problem = problem_for(chip, CONFIGS[name], "bfloat16", 4096, 4096)._replace(quantizes=True)
    assert_compiles(choose_tiling(chip, problem, 1).program(problem._replace(norm=True)), chip)


def test_it_takes_fewer_tokens_the_longer_they_are():
    def most(k, name="block_wise_fp8", dtype="bfloat16", **fields):
        problem = problem_for(CHIPS[2], CONFIGS[name], dtype, 4096, k)
        return quantizing_tokens(CHIPS[2], problem._replace(quantizes=True, **fields))

    assert [most(k) for k in (4096, 8192, 14336, 18944)] == [2, 1, 1, 0]
    assert not (
        most(4100) or most(4096, "block-pow2") or most(4096, dtype="float32") or most(4096, invariant=True)
    )
