"""Routed calls whose x comes as `(codes, scales)`."""

import numpy as np
import pytest

from qlayers._config.config import activation_format
from tests.checks import CONFIGS, cpu_quantize
from tests.kits import random, same_bytes
from tests.layers.mot.pairs import K, assert_routes, call, expected, loaded, split
from tests.ops import reference


def coded(kit, name, x):
    tensors = cpu_quantize(activation_format(CONFIGS[name]), x.reshape(-1, K)).present()
    return tuple(kit.tensor(tensor.reshape(*x.shape[:-1], -1)) for tensor in tensors)


@pytest.mark.parametrize("name", ["block_wise_fp8", "w8a8"])
def test_it_equals_the_float_call(kit, rng, name):
    layer, experts = loaded(kit, rng, name, "bfloat16", (False, True))
    x, lists = random(rng, (2, 6, K), "bfloat16"), split(rng, 12)
    given = coded(kit, name, x), *map(kit.tensor, lists)
    y = assert_routes(kit, rng, layer, experts, x, lists, layer(*given))
    assert same_bytes(y, kit.array(call(kit, layer, x, lists)))
    if not kit.on_gpu:
        wide = kit.array(layer(*given, out_dtype="float32"))
        assert wide.dtype == np.float32
        reference.assert_within(wide, *expected(layer, experts, np.float32(x), lists)[:2])


def test_experts_of_different_schemes(host_kit, rng):
    kit = host_kit
    layer, other = (loaded(kit, rng, name)[0] for name in ("wfp8afp8", "block_wise_fp8"))
    layer.gen_exp, x, lists = other.gen_exp, random(rng, (11, K)), split(rng)
    codes = coded(kit, "wfp8afp8", x)
    y, wanted = kit.array(layer(codes, *map(kit.tensor, lists))), np.zeros((11, 72), np.float32)
    for expert, own in zip((layer, layer.gen_exp), lists, strict=True):
        wanted[own] = kit.array(expert(codes))[own]
    np.testing.assert_allclose(y, wanted, rtol=0, atol=2e-6 * abs(wanted).max())


def test_it_compiles_whole(torch_cpu, rng):
    kit, (layer, _) = torch_cpu, loaded(torch_cpu, rng, "wfp8afp8")
    given = coded(kit, "wfp8afp8", random(rng, (11, K))), *map(kit.tensor, split(rng))
    compiled = kit.lib.compile(layer, backend="aot_eager", fullgraph=True)
    assert same_bytes(*(kit.array(f(*given, out_dtype=kit.lib.bfloat16)) for f in (compiled, layer)))
