"""torch's tensors read without the C exchange API, as they are before torch 2.10."""

import numpy as np
import pytest

from shared_kernels import dlpack
from tests.checks import assert_layer
from tests.kits import random


@pytest.fixture
def old_torch(torch_cpu, monkeypatch):
    monkeypatch.setattr(dlpack, "_exchange", lambda _: None)
    return torch_cpu


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int8", "bool"])
def test_a_view_is_what_torch_says(old_torch, dtype):
    torch = old_torch.lib
    whole = torch.zeros(4, 6, dtype=getattr(torch, dtype))
    parameter = torch.nn.Parameter(whole, whole.is_floating_point())
    for tensor in whole, parameter, whole.T, whole[1:2, 1::2], whole[:1].expand(3, 6), whole[2, 3]:
        expected = tensor.data_ptr(), (dlpack.CPU, 0), dtype, tensor.shape, tensor.stride()
        assert dlpack.view(tensor) == expected and dlpack.pointer(tensor) == tensor.data_ptr()


def test_a_layer_runs_and_gives_gradients(old_torch, rng):
    layer, x = old_torch.layer(random(rng, (8, 64)), "wfp8afp8", random(rng, 8)), random(rng, (3, 64))
    assert_layer(old_torch, layer, x)
    layer(leaf := old_torch.trainable(x)).sum().backward()
    np.testing.assert_allclose(leaf.grad[0], layer.dequantized_weight().sum(0), atol=1e-5)
