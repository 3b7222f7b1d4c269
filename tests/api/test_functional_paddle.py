"""The namesakes of `paddle.nn.quant`, against Paddle's own op and float64."""

import numpy as np
import pytest

from tests.checks import assert_product
from tests.kits import random, same_bytes

K, N = 192, 48  # Groups of 128 are ragged.
CASES = [(8, 80, -1), (8, 70, 64), (4, 90, 64), (4, 70, -1), (4, 80, 128)]


@pytest.mark.parametrize(("bits", "arch", "group"), CASES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_bytes_are_paddles(paddle_cpu, rng, bits, arch, group, dtype):
    kit = paddle_cpu
    arguments = kit.tensor(random(rng, (256, N), dtype)), f"weight_only_int{bits}", arch, group
    ours, theirs = (module.weight_quantize(*arguments) for module in (kit.ql.functional, kit.nn.quant))
    assert all(same_bytes(kit.array(a), kit.array(b)) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(("bits", "arch", "group"), CASES)
def test_the_inverse_and_the_product(kit, rng, bits, arch, group):
    functional, algo, matrix = kit.ql.functional, f"weight_only_int{bits}", random(rng, (K, N))
    matrix[:, 3] = 0
    codes, scales = functional.weight_quantize(kit.tensor(matrix), algo, arch, group)
    values = kit.array(functional.weight_dequantize(codes, scales, algo, group_size=group, arch=arch))
    steps = np.atleast_2d(kit.array(scales))[np.arange(K) // (K if group < 0 else group)]
    assert (abs(values - matrix) <= 0.501 * steps).all()
    x, bias = random(rng, (2, 3, K), "bfloat16"), random(rng, N, "bfloat16")
    y = functional.weight_only_linear(
        kit.tensor(x), codes, kit.tensor(bias), scales, f"int{bits}", arch, group
    )
    assert_product(kit.array(y), x, np.float64(values.T), bias)


def test_bad_arguments_are_named(cpu_kit, rng):
    functional, x = cpu_kit.ql.functional, cpu_kit.tensor(random(rng, (K, N)))
    codes, scales = functional.weight_quantize(x)
    for message, call in {
        "algo must be": lambda: functional.weight_quantize(x, "llm.int8"),
        "group_size must be": lambda: functional.weight_quantize(x, group_size=32),
        "K of 64": lambda: functional.weight_quantize(x[:100]),
        "NaN": lambda: functional.weight_quantize(x * np.inf),
        "weight_scale must": lambda: functional.weight_only_linear(x.T, codes),
        r"weight_scale must have shape \[96\]": lambda: functional.weight_only_linear(
            x.T, codes, None, scales, "int4"
        ),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
