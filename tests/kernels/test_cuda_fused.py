"""The residual and the RMS norm inside the dense CUDA GEMMs, with tilings forced."""

from dataclasses import replace

import numpy as np
import pytest

from qlayers._config.config import activation_format, weight_format
from shared_kernels.backend import Matrix
from shared_kernels.cuda.backend import CudaBackend, problem_of
from shared_kernels.cuda.gemm.choice import choose_tiling
from shared_kernels.cuda.gemm.dense import plan
from shared_kernels.cuda.gemm.fused import fused_tiling, fused_tokens
from shared_kernels.cuda.gemm.mma_stream import MmaStream
from shared_kernels.cuda.gemm.pipeline import Pipeline
from shared_kernels.cuda.gemm.wgmma import Wgmma8Bit, Wgmma16Bit, WgmmaGroups
from shared_kernels.dlpack import view
from shared_kernels.epilogue import Gate
from shared_kernels.formats import round_up
from tests import reference
from tests.checks import CONFIGS, assert_product, cpu_quantize
from tests.fusion.standins import normed, unambiguous
from tests.kernels.scratch import poisoned_scratch
from tests.kernels.test_cuda_compile import CHIPS, LLAMA, assert_compiles, problem_for
from tests.kits import random, same_bytes

RESIDUALS = [
    ("wint4-g128", "bfloat16", MmaStream(2, 2, 16, 2)),
    ("wint8-g32-zeros", "float16", MmaStream(4, 4, 4, 3)),
    ("nvfp4", "float32", MmaStream(16, 4, 4, 2)),  # whose threads have several tokens
    ("w4afp8", "bfloat16", MmaStream(4, 2, 4, 2)),
    ("wint4-g128", "float16", Wgmma16Bit(16, 2, 1, 4, split=8, resident=2)),
    ("wint4-g128", "bfloat16", Wgmma16Bit(48, 3, 1, 2, split=4)),
    ("mxfp4", "bfloat16", Wgmma16Bit(64, 2, 2, 3)),
    ("wint4-g128", "bfloat16", Wgmma16Bit(32, 1, 1, 6, split=2, k_groups=3)),
    ("wint4-g128", "float16", Wgmma16Bit(96, 2, 1, 3, stream_k=True)),
    ("wint8-g-1", "bfloat16", Wgmma16Bit(48, 2, 1, 3, halves=True)),
    ("wint8-g-1", "float16", Wgmma16Bit(128, 2, 1, 3, multicast=2)),
    ("block_wise_fp8", "bfloat16", Wgmma8Bit(16, 1, 1, 9, split=2, resident=2)),
    ("w8a8", "float32", Wgmma8Bit(32, 2, 1, 3)),
    ("w4a8", "float16", WgmmaGroups(48, 2, 1, 2, split=2)),
]
NORMS = [
    ("wint4-g128", "bfloat16", MmaStream(2, 2, 16, 2), 4096),
    ("wint4-g128", "float16", MmaStream(2, 1, 16, 3), 14344),  # with steps that only some warps have
    ("wint8-g32-zeros", "float16", MmaStream(2, 4, 4, 2), 1160),
    ("nvfp4", "bfloat16", MmaStream(4, 4, 2, 3), 600),
    ("mxfp6", "float16", MmaStream(4, 2, 4, 2), 24),  # with warps that have none
]


class Product:
    """A random prepacked weight with a bias, whose launches write into poisoned memory."""

    def __init__(self, kit, rng, name, dtype, n, k, gate=None):
        self.kit, self.backend, config = kit, CudaBackend(0), CONFIGS[name]
        format, self.x_format = weight_format(config, dtype), activation_format(config)
        self.matrix = Matrix(format, n, k, self.x_format, gated=bool(gate), gate=gate)
        self.problem = problem_of(self.backend.device.chip, self.matrix, self.x_format or dtype, dtype)
        planes, self.bias = reference.random_planes(format, n, k, rng), random(rng, n, dtype)
        self.weight, self._bias = reference.dequantize(format, planes, k), kit.tensor(self.bias)
        self._device, tensors = kit.framework.device(self._bias), planes.map(kit.tensor)
        self._packed = kit.framework.empty((self.backend.prepack.size(self.matrix),), "uint8", self._device)
        self.backend.prepack.pack(self.matrix, tensors.map(view), view(self._packed), 0)

    def __call__(self, tiling, x, scales=None, residual=None, gain=None, eps=0.0, quantizes=False):
        steps = {"norm": gain is not None, "residual": residual is not None, "quantizes": quantizes}
        kit, problem = self.kit, self.problem._replace(**steps)
        if isinstance(tiling, Pipeline) and self.backend.device.chip.capability != 90:
            pytest.skip("wgmma needs sm_90")
        gaps = np.full((len(x), 16 + -x[0].nbytes % 16), 255, np.uint8).view(
            x.dtype
        )  # NaN, between the rows of x
        held = [
            None if one is None else kit.tensor(one) for one in (np.hstack([x, gaps]), scales, residual, gain)
        ]
        x_at, scales_at, residual_at, gain_at = (0 if one is None else one.data_ptr() for one in held)
        y = kit.framework.empty((len(x) + 2, self.matrix.outputs), problem.out_dtype, self._device)
        operands = self._packed.data_ptr(), x_at, held[0].shape[1], self._bias.data_ptr(), y[1].data_ptr(), 0
        launch = plan(self.backend.device, problem, len(x), tiling)
        launch(
            poisoned_scratch(kit.tensor),
            *operands,
            scales_at,
            round_up(len(x), 16),
            (residual_at, gain_at, eps),
        )
        y = kit.array(y)
        assert np.isnan(y[[0, -1]]).all(), "wrote outside y"
        return y[1:-1]


@pytest.mark.gpu
@pytest.mark.parametrize("name, dtype, tiling", RESIDUALS, ids=str)
def test_a_residual_has_the_bits_of_a_separate_add(cuda_kit, rng, name, dtype, tiling):
    for n, k, tokens in [
        (2, 16, 1),
        (tiling.rows + 3, 400, tiling.tokens + 1),
        (140 * tiling.rows * getattr(tiling, "resident", 1) + 6, 272, min(tiling.tokens, 20)),
        (3 * tiling.rows - 2, 2064, 2 * tiling.tokens + 9),
    ]:
        product, x = Product(cuda_kit, rng, name, dtype, n, k), random(rng, (tokens, k), dtype)
        operands = (x,)
        if format := product.x_format:
            quantized = cpu_quantize(format, x)
            operands = quantized.codes, np.pad(quantized.scales.T, [(0, 0), (0, -tokens % 16)])
            x = reference.dequantize(format, quantized, k)
        y = product(tiling, *operands)
        rounded = isinstance(tiling, Wgmma16Bit) and product.matrix.format.block[1] != -1
        assert_product(y, x, product.weight, product.bias, rounded, product.problem.operand == "e4m3")
        residual = random(rng, y.shape, dtype, np.median(abs(np.float32(y))))
        expected = (np.float32(y) + np.float32(residual)).astype(y.dtype)
        assert same_bytes(product(tiling, *operands, residual=residual), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name, dtype, tiling, k", NORMS, ids=str)
def test_a_norm_rounds_as_llama_s_does(cuda_kit, rng, name, dtype, tiling, k):
    # The squares of the largest tokens overflow float16, and the smallest are less than eps.
    for n, sizes in (3, [1]), (133 * tiling.rows + 5, [3e3, 0, 2e-3, 1][: tiling.tokens]), (71, [5, 2e-3, 1]):
        product, eps = Product(cuda_kit, rng, name, dtype, n, k), 1e-5
        x = (random(rng, (len(sizes), k)) * np.float32(sizes)[:, None]).astype(dtype)
        gain = unambiguous(x, random(rng, k, dtype), eps)
        normalizing = tiling.with_norm(product.backend.device.chip, product.problem)
        y = product(normalizing, x, gain=gain, eps=eps)
        assert_product(y, normed(x, gain, eps), product.weight, product.bias, rounded_weights=False)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, gate", [("bfloat16", Gate()), ("float16", Gate("swigluoai", 7.0))], ids=str)
def test_a_norm_and_a_gate(cuda_kit, rng, dtype, gate):
    product, tiling = Product(cuda_kit, rng, "wint4-g128", dtype, 2 * 99, 1160, gate), MmaStream(4, 4, 8, 2)
    x = random(rng, (3, 1160), dtype, 30)
    gain = unambiguous(x, random(rng, 1160, dtype, 0.1), 1e-6)
    y = product(tiling.with_norm(product.backend.device.chip, product.problem), x, gain=gain, eps=1e-6)
    assert not np.isnan(y).any() and same_bytes(y, product(tiling, normed(x, gain, 1e-6)))


@pytest.mark.parametrize("chip", CHIPS[::2], ids=["sm_80", "sm_90"])
def test_they_compile(chip):
    plain = problem_for(chip, CONFIGS["wint4-g128"], "bfloat16", 4096, 4096)
    gated = plain._replace(layout=plain.layout._replace(gated=True), gate=Gate().curve, norm=True)
    most = fused_tokens(chip, Matrix(plain.layout.format, 4096, 4096), "bfloat16", 0)
    for problem, tokens in (gated, most.norm), (plain._replace(residual=True), most.residual):
        tiling = fused_tiling(chip, problem, choose_tiling(chip, plain, tokens))
        assert_compiles(tiling.program(problem), chip)


@pytest.mark.parametrize("name", ["wint4-g128", "wint8-g32-zeros", "nvfp4"])
def test_llama_s_products_take_them_without_another_order_of_sums(name):
    chip = CHIPS[2]
    for n, k in LLAMA:
        problem = problem_for(chip, CONFIGS[name], "float16", n, k)
        for tokens in 2, 4:
            plain = choose_tiling(chip, problem, tokens)
            assert fused_tiling(chip, problem._replace(residual=True), plain) == plain
            if k == 4096:
                tiling = fused_tiling(chip, problem._replace(norm=True), plain)
                assert tiling.kept_steps * tiling.warps >= problem.steps
                assert replace(tiling, kept_steps=0, depth=plain.depth) == plain


def test_what_no_kernel_takes():
    chip, config = CHIPS[2], CONFIGS["wint4-g128"]
    problem = problem_for(chip, config, "bfloat16", 4096, 4096)
    refused = [
        (problem._replace(norm=True), 8),
        (problem._replace(norm=True, k=4100), 1),
        (problem._replace(norm=True, k=32768), 1),
        (problem._replace(norm=True, invariant=True), 1),
        (problem_for(chip, config, "float32", 4096, 4096)._replace(norm=True), 1),
        (problem._replace(residual=True, layout=problem.layout._replace(gated=True)), 1),
        (problem._replace(residual=True), 4096),
        (problem_for(chip, CONFIGS["block_wise_fp8"], "bfloat16", 4096, 4096)._replace(residual=True), 4096),
    ]
    assert not [one for one, tokens in refused if fused_tiling(chip, one, choose_tiling(chip, one, tokens))]
