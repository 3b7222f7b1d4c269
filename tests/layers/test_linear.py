"""The product, for every scheme and every kind of x."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qlayers._config.schemes import SCHEMES
from tests.checks import CONFIGS, DTYPES, assert_layer, assert_product, stored_weight
from tests.kits import random, same_bytes

every_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES)
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)
one_of_each_path = pytest.mark.parametrize("scheme", ["wint4", "block_wise_fp8", "mxfp8"])
few_and_many = pytest.mark.parametrize("tokens", [3, 40])


@every_config
@every_dtype
def test_matches_float64(kit, rng, config, dtype):
    layer = kit.layer(random(rng, (200, 712), dtype, 0.05), config, random(rng, 200, dtype))
    assert layer.method.name == kit.method and layer.method.reason
    for tokens in (1, 4, 70):
        assert_layer(kit, layer, random(rng, (tokens, 712), dtype))


@every_scheme
@pytest.mark.parametrize(
    "n, k", [(1, 1), (1, 300), (33, 7), (65, 129), (576, 2048), (2048, 576), (130, 2152)]
)
def test_any_shape(kit, rng, scheme, n, k):
    layer = kit.layer(random(rng, (n, k), "bfloat16"), scheme, random(rng, n, "bfloat16"))
    for tokens in (1, 5, 17, 300):
        assert_layer(kit, layer, random(rng, (tokens, k), "bfloat16"))


@one_of_each_path
@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3, 5), (1, 1)])
def test_leading_dimensions_are_kept(kit, rng, scheme, leading):
    assert_layer(kit, kit.layer(random(rng, (24, 64)), scheme), random(rng, (*leading, 64)))


VIEWS = {
    "transposed": ((72, 20), lambda t: t.T),
    "stepped rows": ((40, 72), lambda t: t[::2]),
    "stepped columns": ((20, 144), lambda t: t[:, ::2]),
    "expanded": ((1, 72), lambda t: t.expand([20, 72])),
    "misaligned": ((20, 80), lambda t: t[:, 1:73]),
    "misaligned row": ((1, 80), lambda t: t[:, 3:75]),
    "odd stride": ((20, 75), lambda t: t[:, :72]),
    "aligned slice": ((20, 96), lambda t: t[:, 8:80]),
    "last token": ((3, 5, 72), lambda t: t[:, -1]),
    "unmergeable": ((3, 5, 4, 72), lambda t: t[:, 1:4, ::3]),
}


@pytest.mark.parametrize("scheme, dtype", [*(("wint4", dtype) for dtype in DTYPES), ("wfp8afp8", "bfloat16")])
@pytest.mark.parametrize("shape, take", VIEWS.values(), ids=VIEWS)
def test_strided_x_equals_its_copy(kit, rng, scheme, dtype, shape, take):
    layer, whole = kit.layer(random(rng, (40, 72), dtype), scheme), random(rng, shape, dtype)
    base = kit.tensor(whole)
    x = take(base)
    strides = kit.framework.view(x).strides
    assert same_bytes(kit.array(layer(x)), assert_layer(kit, layer, kit.array(x)))
    assert same_bytes(kit.array(base), whole) and kit.framework.view(x).strides == strides


@few_and_many
def test_what_lies_beside_x_is_not_read(kit, rng, tokens):
    layer, whole = (
        kit.layer(random(rng, (40, 69), "float16"), "wint4"),
        random(rng, (tokens + 1, 80), "float16"),
    )
    whole[:, 69:] = whole[-1] = np.nan
    y = kit.array(layer(kit.tensor(whole)[:-1, :69]))
    assert same_bytes(y, assert_layer(kit, layer, whole[:-1, :69]))


def test_negative_stride(paddle_cpu, rng):
    layer, x = paddle_cpu.layer(random(rng, (8, 40)), "wint8"), random(rng, (5, 40))
    assert same_bytes(
        paddle_cpu.array(layer(paddle_cpu.tensor(x)[::-1])), assert_layer(paddle_cpu, layer, x[::-1])
    )


@every_dtype
@few_and_many
def test_function_takes_any_float_x_and_a_strided_bias(kit, rng, dtype, tokens):
    x, bias = random(rng, (tokens, 256), dtype), random(rng, 100, dtype)
    for weight_dtype in DTYPES:
        q = kit.ql.quantize(kit.weight(random(rng, (50, 256), weight_dtype, 0.05)), "wint4")
        y = kit.ql.linear(kit.tensor(x), q, bias=kit.tensor(bias)[::2])
        assert_product(kit.array(y), x, stored_weight(kit.state(q), "wint4", 256), bias[::2], kit.on_gpu)


@every_config
@few_and_many
def test_zeros_and_tiny_weights(kit, rng, config, tokens):
    weight = rng.uniform(-0.005, 0.005, (64, 256)).astype(np.float16)
    weight[1] = weight[2, :128] = 0
    weight[3] *= np.float16(0.01)
    bias, x = random(rng, 64, "float16", 0.01), random(rng, (tokens, 256), "float16")
    x[1] = 0
    y = assert_layer(kit, kit.layer(weight, config, bias), x)
    assert same_bytes(y[1], bias) and (y[:, 1] == bias[1]).all()


@every_scheme
@few_and_many
def test_fp16_accumulates_in_fp32(kit, rng, scheme, tokens):
    layer = kit.layer(random(rng, (64, 4096), "float16", 0.02), scheme)
    assert_layer(kit, layer, rng.uniform(20, 60, (tokens, 4096)).astype(np.float16))


@pytest.mark.parametrize("weight_size, x_size", [(1e-12, 1e-8), (1e9, 1e12), (1e-20, 1e20)])
@few_and_many
def test_bf16_keeps_its_range(kit, rng, weight_size, x_size, tokens):
    layer = kit.layer(random(rng, (32, 256), "bfloat16", weight_size), "wint4")
    assert_layer(kit, layer, random(rng, (tokens, 256), "bfloat16", x_size))


@pytest.mark.parametrize(
    "scheme, dtype",
    [
        *(("wint4", dtype) for dtype in DTYPES),
        *((s, "bfloat16") for s in ("wfp8afp8", "block_wise_fp8", "w8a8", "mxfp8", CONFIGS["static"])),
    ],
)
@few_and_many
def test_nan_stays_in_its_token(kit, rng, scheme, dtype, tokens):
    weight, x = random(rng, (48, 200), dtype), random(rng, (tokens, 200), dtype)
    weight[0] = 0
    layer = kit.layer(weight, scheme)
    clean = assert_layer(kit, layer, x)
    x[1, 199] = np.nan
    y = kit.array(layer(kit.tensor(x)))
    assert np.isnan(y[1]).all() and same_bytes(np.delete(y, 1, 0), np.delete(clean, 1, 0))


@pytest.mark.parametrize("config", ["tensor_wise_fp8", CONFIGS["nvfp4-a4"]], ids=["fp8", "nvfp4"])
@pytest.mark.parametrize("tokens", [5, 150, 700])
def test_nan_reaches_its_token_through_a_shared_scale(kit, rng, config, tokens):
    x = random(rng, (tokens, 200), "bfloat16")
    x[-2, 7] = np.nan
    assert np.isnan(kit.array(kit.layer(random(rng, (48, 200), "bfloat16"), config)(kit.tensor(x)))[-2]).all()


@few_and_many
def test_a_static_scale_saturates(kit, rng, tokens):
    x = random(rng, (tokens, 256), "bfloat16", 10 * 448 * 0.01)
    assert_layer(kit, kit.layer(random(rng, (48, 256), "bfloat16"), CONFIGS["static"]), x)


@few_and_many
def test_nvfp4_in_fp16_does_not_overflow(kit, tokens):
    layer = kit.layer(np.full((16, 256), 6 * 448e-4, np.float32), "nvfp4")
    state = kit.state(layer)
    assert (state["weight"] == 0x77).all() and (state["weight_scale"].astype(np.float32) == 448).all()
    y = assert_layer(kit, kit.cast(layer, "float16"), np.ones((tokens, 256), np.float16))
    assert (y == np.float16(68.8128)).all()


@pytest.mark.parametrize("config", ["wint8-g32", "block-a16"])
@few_and_many
def test_scales_too_small_for_fp16(kit, rng, config, tokens):
    layer = kit.cast(kit.layer(random(rng, (64, 256), scale=3e-4), CONFIGS[config]), "float16")
    assert_layer(kit, layer, random(rng, (tokens, 256), "float16", 100))


@pytest.mark.parametrize("scheme", ["wint4", "block_wise_fp8"])
def test_threads_share_a_layer_and_get_the_same_bits(kit, rng, scheme):
    layer = kit.layer(random(rng, (256, 4096), "bfloat16"), scheme)
    inputs = [random(rng, (tokens, 4096), "bfloat16") for tokens in (1, 2, 16, 64)]
    expected = [assert_layer(kit, layer, x) for x in inputs]

    def repeat(x, y):
        tensor = kit.tensor(x)
        return all(
            same_bytes(kit.array(result), y)
            for result in [layer(tensor) for _ in range(25 if kit.on_gpu else 2)]
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(repeat, 2 * inputs, 2 * expected))


@every_dtype
def test_no_config_means_unquantized(kit, rng, dtype):
    weight, bias, x = random(rng, (24, 64), dtype), random(rng, 24, dtype), random(rng, (2, 3, 64), dtype)
    layer = kit.layer(weight, None, bias)
    assert layer.method.name == "unquantized" and layer.quant_config is None
    assert same_bytes(kit.weight_array(layer.dequantized_weight()), weight.astype(np.float32))
    assert_product(kit.array(layer(kit.tensor(x))), x, weight.astype(np.float64), bias)


@every_dtype
def test_gradients_reach_x_and_bias(kit, rng, dtype):
    q = kit.ql.quantize(kit.weight(random(rng, (24, 64), dtype)), "wint4")
    x, bias = kit.trainable(random(rng, (2, 3, 64), dtype)), kit.trainable(random(rng, 24, dtype))
    grad = random(rng, (2, 3, 24), dtype)
    kit.ql.linear(x, q, bias).backward(kit.tensor(grad))
    assert_product(kit.array(x.grad), grad, stored_weight(kit.state(q), "wint4", 64).T)
    assert_product(kit.array(bias.grad)[:, None], grad.reshape(6, 24).T, np.ones((1, 6)))


@pytest.mark.parametrize("scheme", ["wint4", "wfp8afp8"])
def test_empty_input_launches_nothing(torch_cpu, rng, monkeypatch, scheme):
    layer = torch_cpu.layer(random(rng, (24, 64)), scheme)
    for kernel in ("gemm", "quantize"):
        monkeypatch.setattr(f"shared_kernels.cpu.{kernel}", lambda *_, **__: pytest.fail("launched"))
    assert list(layer(torch_cpu.tensor(random(rng, (2, 0, 64)))).shape) == [2, 0, 24]
