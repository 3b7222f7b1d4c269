"""The `native` method: torch's ops for real, and Paddle's against stand-ins, as its CPU build has none."""

import copy
import warnings

import numpy as np
import pytest

from qlayers import get_config, select_method
from qlayers._config import platforms
from qlayers._engines import selection
from qlayers._engines.native import choice
from qlayers._framework.fused import FUSED_OPS
from qlayers._framework.protocol import Device
from qlayers._packing.paddle_layouts import unpack_weight_only
from tests.checks import assert_product, stored_weight
from tests.kits import TorchKit, random, same_bytes

N = 192
INT4, INT8 = get_config("wint4", group_size=32), get_config("wint8")


@pytest.fixture(autouse=True)
def fresh_choices(monkeypatch):
    monkeypatch.delenv("QLAYERS_METHOD", raising=False)
    monkeypatch.setitem(platforms._TABLE, ("cpu", None, None), ("native", "framework"))
    monkeypatch.setitem(platforms._TABLE, ("gpu", None, None), ("native",))
    monkeypatch.setattr(selection, "_warned", set())
    yield
    choice._trial.cache_clear()
    selection._first_that_serves.cache_clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def served(request):
    return TorchKit(request.param)


def check_layer(kit, rng, config, k, dtype, token_counts):
    """The op serves, holds the codes and scales that `framework` would, and multiplies by them."""
    weight = kit.weight(random(rng, (N, k), dtype, 0.05))
    held, plain = kit.ql.quantize(weight, config), kit.ql.quantize(weight, config, method="framework")
    assert held.method.name == "native", held.method.reason
    assert same_bytes(kit.state(held), kit.state(plain))
    assert same_bytes(kit.array(held.dequantize()), kit.array(plain.dequantize()))
    values = stored_weight(kit.state(plain), config, k)
    for tokens in token_counts:
        x = random(rng, (tokens, k), dtype)
        rounded = kit.on_gpu and (config.group_size != -1 or tokens > 128)
        assert_product(kit.array(kit.ql.linear(kit.tensor(x), held)), x, values, rounded_weights=rounded)
    return held


@pytest.mark.parametrize(
    ("config", "k"),
    [(INT4, 96), (get_config("wint4", group_size=64), 576), (get_config("wint4"), 384), (INT8, 96)],
)
def test_torch_ops_take_our_codes_and_scales(served, rng, config, k):
    for dtype in ("bfloat16",) if served.on_gpu else ("bfloat16", "float16", "float32"):
        held = check_layer(served, rng, config, k, dtype, (0, 1, 2, 17, 100, 200))
    assert (held._engine._kernel.columns is not None) == (served.on_gpu and config != INT8)


@pytest.mark.parametrize("config", [INT4, INT8], ids=["wint4", "wint8"])
def test_a_native_layer_is_an_ordinary_layer(served, rng, config):
    kit, bias = served, random(rng, N, "bfloat16")
    layer, other = (kit.layer(random(rng, (N, 96), "bfloat16"), config, bias) for _ in range(2))
    wide = kit.tensor(random(rng, (2, 1, 193), "bfloat16"))
    for x in (wide[..., 1::2], wide[:1, :, 1:97], wide[0, 0, 3:99]):  # stepped, and not aligned
        assert (layer(x) == kit.ql.linear(x.clone(), layer._weight) + layer.bias).all()

    x, addresses = wide[..., :96], [tensor.data_ptr() for tensor in layer.parameters()]
    assert (copy.deepcopy(layer)(x) == layer(x)).all()
    kit.load(layer, other.state_dict())
    assert (layer(x) == other(x)).all() and addresses == [tensor.data_ptr() for tensor in layer.parameters()]

    x, state = random(rng, (3, 96)), kit.state(layer)  # The op takes only the dtype of the scales.
    y = kit.array(kit.cast(layer, "float32")(kit.tensor(x)))
    assert_product(y, x, stored_weight(state, config, 96), bias)


@pytest.mark.parametrize(
    ("config", "shape", "phrase"),
    [
        ("mxfp4", (N, 96), "no fused op on cpu"),
        (get_config(INT4, symmetric=False), (N, 96), "no fused op on cpu"),
        ("w8a8", (N, 96), "float activations"),
        (INT4, (100, 96), r"multiple of 64 and K of 32, not \[100, 96\]"),
        ("wint4", (N, 96), "K of 128"),
    ],
)
def test_what_no_op_takes_goes_on_quietly(torch_cpu, rng, config, shape, phrase):
    weight = torch_cpu.weight(random(rng, shape))
    with warnings.catch_warnings(action="error"):
        method = torch_cpu.ql.quantize(weight, config).method
    assert method.name == "framework" and "native cannot serve" in method.reason
    with pytest.raises(ValueError, match=phrase):
        torch_cpu.ql.quantize(weight, config, method="native")


@pytest.mark.parametrize(
    ("fault", "phrase"), [("missing", "failed .AttributeError"), ("off", "disagrees"), ("nan", "disagrees")]
)
def test_a_missing_or_wrong_op_steps_aside(torch_cpu, rng, monkeypatch, fault, phrase):
    torch, real = torch_cpu.lib, torch_cpu.lib._weight_int8pack_mm

    def wrong(x, *operands):  # only in its kernel for many tokens
        return real(x, *operands) * (1 if len(x) == 1 else {"off": 127 / 128, "nan": np.nan}[fault])

    if fault == "missing":
        monkeypatch.delattr(torch, "_weight_int8pack_mm")
    else:
        monkeypatch.setattr(torch, "_weight_int8pack_mm", wrong)
    with pytest.warns(RuntimeWarning, match=f"falls back to framework.*_weight_int8pack_mm {phrase}"):
        layer = torch_cpu.layer(random(rng, (N, 96), "float16"), INT8)
    assert layer.method.name == "framework" and "_weight_int8pack_mm" in layer.method.reason


def test_the_variable_leaves_quantizers_working(torch_cpu, rng, monkeypatch):
    quantize, x = torch_cpu.ql.functional.fp8_per_token_quant, torch_cpu.tensor(random(rng, (3, 64)))
    expected = torch_cpu.array(quantize(x)[0])
    monkeypatch.setenv("QLAYERS_METHOD", "native")
    assert same_bytes(torch_cpu.array(quantize(x)[0]), expected)


def test_a_slow_op_serves_only_when_it_is_asked_for(torch_cpu, rng, monkeypatch):
    monkeypatch.setattr(choice, "FUSED_OPS", [op._replace(is_slow=True) for op in FUSED_OPS])
    weight = torch_cpu.weight(random(rng, (N, 96)))
    assert "slower than framework" in torch_cpu.ql.quantize(weight, INT8).method.reason
    assert torch_cpu.ql.quantize(weight, INT8, method="native").method.name == "native"


def test_a_layout_of_whole_words_is_decoded_with_x_reordered(torch_cpu, rng, monkeypatch):
    """A stand-in for a GPU's prepack, and for an op that reads it."""
    from torch_impl import fused

    def convert(fields):
        n, k = fields.shape
        tiled = fields.view(n // 8, 8, k // 32, 4, 4, 2).permute(0, 2, 1, 4, 5, 3).reshape(n, k)
        return tiled[:, ::2] + tiled[:, 1::2] * 16

    def multiply(kernel, x, codes, scales):
        steps = kernel.unpack_scales(scales).repeat_interleave(64, 1)
        return x @ ((fused._fields(kernel.unpack_codes(codes)).float() - 8) * steps).T

    monkeypatch.setattr(fused, "_convert", convert)
    monkeypatch.setattr(fused, "_layout", fused._layout.__wrapped__)
    monkeypatch.setattr(fused._Int4Kernel, "__call__", multiply)
    held = check_layer(torch_cpu, rng, get_config("wint4", group_size=64), 192, "float32", (1, 200))
    assert held._engine._kernel.columns.tolist()[:4] == [0, 8, 16, 24]


def test_named_platforms_say_which_op_they_would_take():
    assert select_method("wint8", "xpu").reason == "xpu: paddle's own weight_only_linear"
    assert select_method("wint8", "xpu", layer="moe").name == "framework"
    assert select_method("wint4", "xpu").name == "framework"
    assert select_method("wint4", "mps").name == "native"


@pytest.mark.parametrize(
    ("platform", "scheme", "group"),
    [("xpu", "wint8", -1), ("gpu", "wint8", -1), ("gpu", "wint8", 64), ("gpu", "wint4", 128)],
)
def test_paddles_op_is_given_what_its_source_reads(paddle_cpu, rng, monkeypatch, platform, scheme, group):
    """NumPy does the arithmetic of each platform's kernel."""
    kit, paddle, framework = paddle_cpu, paddle_cpu.lib, type(paddle_cpu.framework)
    make = framework.fused_kernel

    def stand_in(x, weight, bias, scales, kind, arch, group=-1):
        assert weight.dtype == paddle.int8 and bias is None and scales.ndim == (1 if group == -1 else 2)
        codes, steps = kit.array(weight), kit.array(scales).astype(np.float64)
        if platform == "xpu":
            assert scales.dtype == paddle.float32
            steps /= 127
        else:
            assert scales.dtype == x.dtype
            codes = unpack_weight_only(codes, int(kind[3:]), arch)
        steps = steps[:, None] if group == -1 else steps.T.repeat(group, 1)
        y = kit.array(x).astype(np.float64) @ (codes * steps).T
        return kit.tensor(y.astype(kit.array(x).dtype))

    ops = [op._replace(platforms=("cpu",)) for op in FUSED_OPS if platform in op.platforms]
    monkeypatch.setattr(choice, "FUSED_OPS", ops)
    monkeypatch.setattr(
        framework, "fused_kernel", lambda self, matrix, _: make(self, matrix, Device(platform))
    )
    config = get_config(scheme, group_size=group)
    with pytest.warns(RuntimeWarning, match="weight_only_linear failed"):  # The real op has no CPU kernel.
        kit.ql.quantize(kit.weight(random(rng, (N, 128), "float16")), config)

    monkeypatch.setattr(paddle.nn.quant, "weight_only_linear", stand_in)
    held, x = check_layer(kit, rng, config, 256, "bfloat16", (1, 5)), random(rng, (3, 256))
    assert_product(
        kit.array(kit.ql.linear(kit.tensor(x), held)), x, stored_weight(kit.state(held), config, 256)
    )
