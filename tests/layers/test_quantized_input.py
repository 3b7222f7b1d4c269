"""Activations that arrive as (codes, scales)."""

import numpy as np
import pytest

from qlayers._config.config import activation_format
from qlayers._config.schemes import ACTIVATIONS
from tests import reference
from tests.checks import CONFIGS, assert_product, cpu_quantize, stored_weight, sums_in_fp8
from tests.kits import random, same_bytes


def quantized(kit, format, x):
    """What a layer takes, with x's leading dimensions, and the values that it stands for."""
    tensors = cpu_quantize(format, x.reshape(-1, x.shape[-1]))
    values = reference.dequantize(format, tensors, x.shape[-1]).reshape(x.shape)
    scales = tensors.scales if format.block[0] == -1 else tensors.scales.reshape(*x.shape[:-1], -1)
    tensors = tensors._replace(codes=tensors.codes.reshape(*x.shape[:-1], -1), scales=scales)
    return tuple(tensors.map(kit.tensor).present()), values


@pytest.mark.parametrize("name", [n for n, c in CONFIGS.items() if c.activations and not c.input_scale])
def test_equals_letting_the_layer_quantize(kit, rng, name):
    layer = kit.layer(random(rng, (72, 300), "bfloat16"), CONFIGS[name], random(rng, 72, "bfloat16"))
    x = random(rng, (3, 7, 300), "bfloat16")
    given, _ = quantized(kit, activation_format(CONFIGS[name]), x)
    assert same_bytes(kit.array(layer(given)), kit.array(layer(kit.tensor(x))))


@pytest.mark.parametrize("out_dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "scheme, activations",
    [
        ("wint8", "mxfp4"),
        ("wfp8", "fp8_per_token"),
        ("wfp8afp8", "fp8_per_group"),
        ("block_wise_fp8", "fp8_per_tensor"),
    ],
)
def test_other_formats_and_output_dtypes(kit, rng, scheme, activations, out_dtype):
    bias = (rng.integers(-8, 8, 72) / 4).astype(reference.dtype("bfloat16"))
    layer = kit.layer(random(rng, (72, 300), "bfloat16"), scheme, bias)
    given, values = quantized(kit, ACTIVATIONS[activations], random(rng, (21, 300)))
    y = kit.array(layer(given, out_dtype=getattr(kit.lib, out_dtype)))
    assert y.dtype == out_dtype
    fp8_sums = sums_in_fp8(kit.method, layer.quant_config)
    assert_product(y, values, stored_weight(kit.state(layer), scheme, 300), bias, fp8_sums=fp8_sums)


def test_no_tokens(kit, rng):
    layer = kit.layer(random(rng, (8, 64)), "w8a8")
    given = kit.tensor(np.zeros((2, 0, 64), np.int8)), kit.tensor(np.zeros((2, 0, 1), np.float32))
    assert list(layer(given).shape) == [2, 0, 8]


def test_what_fits_no_format_is_refused(kit, rng):
    layer, x = kit.layer(random(rng, (8, 256)), "block_wise_fp8"), random(rng, (4, 256))
    (codes, scales), _ = quantized(kit, ACTIVATIONS["fp8_per_group"], x)
    for given in (
        (codes, scales[:3]),
        (codes[:, :128], scales),
        quantized(kit, ACTIVATIONS["int8_per_token"], x)[0],
    ):
        with pytest.raises(ValueError, match="float8_e4m3fn activations with K = 256, got"):
            layer(given)
    with pytest.raises(TypeError, match=r"out_dtype must be .* got int8"):
        layer((codes, scales), out_dtype="int8")
    with pytest.raises(TypeError, match="must have dtype float16, got float32"):
        layer(kit.tensor(x), out_dtype="float16")
