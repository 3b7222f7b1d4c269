"""Each CUDA GEMM at the edges of its pipeline, with tilings forced and any code at all."""

import numpy as np
import pytest

from qlayers._config import weight_format
from shared_kernels.cuda import gemm
from shared_kernels.cuda.backend import CudaBackend
from shared_kernels.cuda.tiling import MmaTiling, WgmmaTiling, choose_tiling
from shared_kernels.dlpack import view
from shared_kernels.gpu.driver import Chip
from tests import reference
from tests.checks import CONFIGS, DTYPES, assert_product
from tests.kits import random, same_bytes

pytestmark = pytest.mark.gpu

TILINGS = [
    MmaTiling(2, 1, 16, 2, 1),
    MmaTiling(4, 4, 8, 3, 1),
    MmaTiling(8, 2, 2, 2, 1),
    MmaTiling(32, 4, 4, 2, 1),
    WgmmaTiling(16, 1, 1, 3, 4, 1, 3),
    WgmmaTiling(16, 2, 1, 4, 4, 8, 2),
    WgmmaTiling(48, 3, 1, 2, 2, 3, 1),
    WgmmaTiling(64, 2, 1, 3, 2, 4, 2),
    WgmmaTiling(128, 2, 2, 3, 2, 2, 1),
    WgmmaTiling(128, 2, 2, 3, 2, 1, 1),
    WgmmaTiling(192, 3, 1, 2, 2, 1, 1),
    WgmmaTiling(256, 2, 1, 2, 2, 1, 1),
]


def check(kit, rng, format, dtype, tiling, n, k, tokens):
    backend, framework = CudaBackend(0), kit.framework
    if isinstance(tiling, WgmmaTiling) and backend.device.chip.capability != 90:
        pytest.skip("wgmma needs sm_90")
    planes = reference.random_planes(format, n, k, rng)
    x, bias = random(rng, (tokens, k), dtype), random(rng, n, dtype)
    tensors, x_tensor, bias_tensor = planes.map(kit.tensor), kit.tensor(x), kit.tensor(bias)
    device = framework.device(x_tensor)
    packed = framework.empty((backend.prepack.size(format, n, k),), "uint8", device)
    backend.prepack.pack(format, n, k, tensors.map(view), view(packed), 0)

    unpacked = format.planes(n, k).map(lambda spec: framework.empty(*spec, device))
    backend.prepack.unpack(format, n, k, view(packed), unpacked.map(view), 0)
    assert all(map(same_bytes, unpacked.map(kit.array).present(), planes.present()))

    y = framework.empty((tokens + 2, n), dtype, device)
    launch = gemm.plan(backend.device, format, n, k, dtype, tokens, tiling)
    launch(packed.data_ptr(), x_tensor.data_ptr(), k, bias_tensor.data_ptr(), y[1].data_ptr(), 0)
    y = kit.array(y)
    assert np.isnan(y[[0, -1]]).all(), "wrote outside y"
    rounded = isinstance(tiling, WgmmaTiling) and format.block[1] != -1
    assert_product(y[1:-1], x, reference.dequantize(format, planes, k), bias, rounded)


@pytest.mark.parametrize("tiling", TILINGS, ids=lambda tiling: "-".join(map(str, tiling)))
@pytest.mark.parametrize("config, dtype", [("wint4-g128", "bfloat16"), ("wint8-g-1-zeros", "float16")])
def test_pipeline_edges(torch_gpu, rng, config, dtype, tiling):
    format = weight_format(CONFIGS[config], dtype)
    # K below one step, around one turn of the ring, and several turns; then more tiles than SMs.
    for n, k, tokens in [
        (2, 8, 1),
        (tiling.rows + 2, 392, tiling.tokens),
        (3 * tiling.rows - 2, 7000, tiling.tokens + 1),
        (140 * tiling.rows * tiling.resident + 6, 264, min(tiling.tokens, 20)),
        (4400, 136, 9 * tiling.tokens - 1),
    ]:
        check(torch_gpu, rng, format, dtype, tiling, n, k, tokens)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [7, 100])
@pytest.mark.parametrize("config", ["wint4-g32-zeros", "wint8-g-1"])
def test_tilings_chosen_for_ampere(torch_gpu, rng, config, dtype, tokens):
    format = weight_format(CONFIGS[config], dtype)
    tiling = choose_tiling(Chip(86, 84, 101376), format, 1001, 1160, dtype, tokens)
    check(torch_gpu, rng, format, dtype, tiling, 1001, 1160, tokens)
