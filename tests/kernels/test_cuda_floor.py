"""Decoding each kind of prepack for the framework's matmul, on GPUs other than Hopper."""

import numpy as np
import pytest

from qlayers._config.config import activation_format, weight_format
from shared_kernels.backend import FLOOR_ROWS, Matrix
from shared_kernels.cuda.backend import CudaBackend
from shared_kernels.dlpack import view
from tests import reference
from tests.checks import DTYPES, assert_layer, assert_product, on_floor, spacing
from tests.kernels.scratch import poisoned_scratch
from tests.kernels.test_cuda_gemm import FOUR_BIT_PAIRS, PAIRS
from tests.kits import random

pytestmark = pytest.mark.gpu

SIXTEEN_BIT = "wint4-g32-zeros", "wint8-g-1-zeros", "wint8-g64", "block-a16", "mxfp6", "mxfp8", "nvfp4"
EIGHT_BIT = *FOUR_BIT_PAIRS, "w8a8", "wfp8afp8", "block_wise_fp8", "block-pow2"


def prepacked(kit, matrix, planes):
    backend, tensors = CudaBackend(0), planes.map(kit.tensor)
    packed = kit.framework.empty(
        (backend.prepack.size(matrix),), "uint8", kit.framework.device(tensors.codes)
    )
    backend.prepack.pack(matrix, tensors.map(view), view(packed), 0)
    return backend, packed


@pytest.mark.parametrize(
    "name, dtype", [(name, DTYPES[i % 2]) for i, name in enumerate(SIXTEEN_BIT + EIGHT_BIT)]
)
@pytest.mark.parametrize("k", [400, 301])
def test_each_weight_is_rounded_once(cuda_kit, rng, monkeypatch, name, dtype, k):
    monkeypatch.setenv("QLAYERS_CUDA_ARCH", str(min(CudaBackend(0).device.capability, 89)))
    format, n = weight_format(PAIRS[name], dtype), FLOOR_ROWS + 75
    matrix, planes = (
        Matrix(format, n, k, activation_format(PAIRS[name])),
        reference.random_planes(format, n, k, rng),
    )
    backend, packed = prepacked(cuda_kit, matrix, planes)
    out = cuda_kit.framework.empty((n + 1, k), dtype, cuda_kit.framework.device(packed))
    for rows in slice(FLOOR_ROWS, n), slice(0, FLOOR_ROWS):
        backend.prepack.decode(matrix, packed.data_ptr(), rows.start, view(out[rows]), 0)
    out, expected = cuda_kit.array(out), reference.dequantize(format, planes, k)
    assert np.isnan(out[-1]).all(), "wrote past the last row"
    assert (abs(out[:-1].astype(np.float64) - expected) <= 0.501 * spacing(expected, out.dtype)).all()


@pytest.mark.parametrize("name", ["w8a8", "w4a8", "block_wise_fp8", "nvfp4-a4", "mxfp4-a4", "static"])
def test_a_layer_on_either_side_of_the_floor(cuda_kit, rng, monkeypatch, name):
    monkeypatch.setenv("QLAYERS_CUDA_ARCH", "80")
    monkeypatch.setattr("shared_kernels.cuda.backend.first_on_floor", lambda *_: 50)
    layer = cuda_kit.layer(
        random(rng, (200, 712), "bfloat16", 0.05), PAIRS[name], random(rng, 200, "bfloat16")
    )
    for tokens in 49, 50:
        x = random(rng, (tokens, 712), "bfloat16")
        x[1] = 0
        assert_layer(cuda_kit, layer, x)
        assert on_floor(layer, tokens) == (tokens == 50)


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("architecture", ["80", ""])
def test_every_e4m3_scale_joins_its_codes_exactly(cuda_kit, rng, monkeypatch, tokens, dtype, architecture):
    monkeypatch.setenv("QLAYERS_CUDA_ARCH", architecture)
    format, x = weight_format(PAIRS["nvfp4"], dtype), random(rng, (tokens, 16), dtype)
    planes = reference.random_planes(format, 256, 16, rng)
    planes.outer[:] = 1
    planes.scales.view(np.uint8)[:, 0] = rng.permutation(256)
    matrix, weight = Matrix(format, 256, 16), reference.dequantize(format, planes, 16)
    backend, packed = prepacked(cuda_kit, matrix, planes)
    tensor, y = (
        cuda_kit.tensor(x),
        cuda_kit.framework.empty((tokens, 256), dtype, cuda_kit.framework.device(packed)),
    )
    gemm = backend.gemm(matrix, planes._replace(codes=view(packed)), dtype, dtype)
    gemm.borrow_from(poisoned_scratch(cuda_kit.tensor))
    gemm(tensor.data_ptr(), tokens, 16, 0, y.data_ptr(), 0)
    y, finite = cuda_kit.array(y), np.isfinite(weight).all(1)
    assert finite.sum() == 254 and np.isnan(y[:, ~finite]).all()
    assert_product(y[:, finite], x, weight[finite], rounded_weights=False)
