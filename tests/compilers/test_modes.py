"""Autocast, AMP and inference mode."""

import copy
import importlib
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest

from tests.checks import assert_product
from tests.compilers.cases import CASES, K, N, assert_same, first, share_tables
from tests.kits import random, same_bytes


@contextmanager
def autocast(kit, dtype, level="O1", **options):
    if kit.name == "torch":
        with kit.lib.autocast(kit.device, getattr(kit.lib, dtype)):
            yield
    elif kit.on_gpu:
        with kit.lib.amp.auto_cast(level=level, dtype=dtype, **options):
            yield
    else:  # On the CPU auto_cast only warns, so the state that it sets on a GPU is set by hand.
        core = kit.lib.base.core
        state = core._get_amp_attrs()
        with pytest.warns(UserWarning, match="no effect"), kit.lib.amp.auto_cast(level=level, **options):
            state._amp_level, state._amp_dtype = getattr(core.AmpLevel, level), dtype
            yield


@pytest.mark.parametrize("name", CASES)
def test_a_layer_follows_autocast(kit, rng, name):
    case = CASES[name](kit, rng, "float32")
    x, *rest = case.inputs(kit, rng, 11)
    with autocast(kit, "bfloat16", "O2" if name in ("static", "mot", "moe") else "O1"):
        y = first(case.layer(x, *rest))
        assert_same(kit, first(case.layer(kit.framework.copy(x, dtype="bfloat16"), *rest)), y)
    twin = kit.cast(copy.deepcopy(case.layer), "bfloat16")
    y, expected = kit.array(y), kit.array(first(twin(kit.framework.copy(x, dtype="bfloat16"), *rest)))
    assert y.dtype.name == "bfloat16" and expected.any()
    if name in ("mot-float", "moe-rank"):  # Their float32 weights need not be rounded, as the twin's are.
        assert abs(y.astype(float) - expected).max() <= 2**-6 * abs(expected.astype(float)).max()
    else:
        assert same_bytes(y, expected)


def test_the_function_codes_and_gradients_under_autocast(cpu_kit, rng):
    kit = cpu_kit
    x, bias, weights = random(rng, (5, K)), random(rng, N), random(rng, (5, N), "float16")
    layer = kit.layer(random(rng, (N, K)), "wint8", bias)
    values, leaf = kit.weight_array(layer.dequantized_weight()).astype(float), kit.trainable(x)
    codes = kit.ql.functional.fp8_per_token_quant(kit.tensor(x))
    with autocast(kit, "float16"):
        y, from_codes = kit.ql.linear(leaf, layer._weight, layer.bias), layer(codes)
        with pytest.raises(TypeError, match="got int32"):
            layer(kit.tensor(x.astype(np.int32)))
    assert_product(kit.array(y), x.astype(np.float16), values, bias.astype(np.float16), False)
    assert_same(kit, from_codes, layer(codes, out_dtype="float16"))
    y.backward(kit.tensor(weights))
    assert kit.array(leaf.grad).dtype == np.float32
    assert_product(kit.array(leaf.grad).astype(np.float16), weights, values.T)


def test_paddles_black_list(paddle_cpu, rng):
    layer, x = CASES["wint4"](paddle_cpu, rng, "float32").layer, random(rng, (3, K), "float16")
    with autocast(paddle_cpu, "float16", custom_black_list={"matmul_v2"}):
        y = layer(paddle_cpu.tensor(x))
    assert_same(paddle_cpu, y, layer(paddle_cpu.tensor(x.astype(np.float32))))


@pytest.mark.parametrize("name", ["wint4", "static", "merged", "mot", "moe"])
def test_decorating_leaves_codes_and_scales_alone(paddle_cpu, rng, name):
    kit = paddle_cpu
    case = CASES[name](kit, rng, "float32")
    before, twin = kit.state(case.layer), kit.cast(copy.deepcopy(case.layer), "bfloat16")
    layer = kit.lib.amp.decorate(case.layer, level="O2", dtype="bfloat16")
    # On the CPU it returns before this, its step that casts.
    importlib.import_module("paddle.amp.auto_cast").amp_initialize([layer], "bfloat16", None)
    for key, array in kit.state(layer).items():
        assert same_bytes(array, before[key].astype("bfloat16") if key.endswith("bias") else before[key]), key
    inputs = case.inputs(kit, rng, 11, "bfloat16")
    assert_same(kit, layer(*inputs), twin(*inputs))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("built_inside", [False, True])
def test_inference_mode(torch_cpu, rng, name, built_inside):
    kit, inside = torch_cpu, torch_cpu.lib.inference_mode
    with inside(built_inside):
        case = CASES[name](kit, rng, "float32")
    for loading in inside, nullcontext:
        other, (x, *rest) = CASES[name](kit, rng, "float32").layer, case.inputs(kit, rng, 11)
        with loading():
            case.layer.load_state_dict(other.state_dict())
        share_tables(case.layer, other)
        for running in inside, nullcontext:
            with running():
                assert_same(kit, case.layer(x, *rest), other(x, *rest))
    if not name.startswith("moe"):
        first(case.layer(x.requires_grad_(), *rest)).sum().backward()
        assert x.grad.any()
