"""PyTorch and Paddle agree to the bit."""

import pytest

from tests.checks import CONFIGS, DTYPES
from tests.kits import random, same_bytes


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_same_bytes_and_outputs(torch_cpu, paddle_cpu, rng, config, dtype):
    weight, bias = random(rng, (75, 576), dtype, 0.05), random(rng, 75, dtype)
    in_torch, in_paddle = torch_cpu.layer(weight, config, bias), paddle_cpu.layer(weight, config, bias)
    assert same_bytes(torch_cpu.state(in_torch), paddle_cpu.state(in_paddle))
    for shape in ((1, 576), (3, 20, 576)):
        x = random(rng, shape, dtype)
        assert same_bytes(
            torch_cpu.array(in_torch(torch_cpu.tensor(x))), paddle_cpu.array(in_paddle(paddle_cpu.tensor(x)))
        )


def test_a_state_dict_crosses_over(torch_cpu, paddle_cpu, rng):
    for source, target in ((torch_cpu, paddle_cpu), (paddle_cpu, torch_cpu)):
        made, taker = (kit.layer(random(rng, (20, 100), "bfloat16"), "wint4") for kit in (source, target))
        target.load(taker, {name: target.tensor(array) for name, array in source.state(made).items()})
        expected = source.weight_array(made.dequantized_weight())
        assert same_bytes(target.weight_array(taker.dequantized_weight()), expected)
