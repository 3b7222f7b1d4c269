"""A weight that is stored under a column map behaves as any other."""

import pickle

import numpy as np
import pytest

from qlayers import get_config
from qlayers._config.schemes import ACTIVATIONS
from qlayers._weight.spec import WeightSpec
from qlayers._weight.weight import build_weight
from tests.checks import CONFIGS, assert_product
from tests.kits import random, same_bytes
from tests.layers.parallel.loads import act_order, assert_holds, assert_rank, load, quantized, uneven
from tests.layers.test_quantized_input import quantized as quantized_input

CONFIG = CONFIGS["wint4-g64-zeros"]


def test_a_plain_linear_takes_act_order(storage_kit, rng):
    kit = storage_kit
    (first, _), (state, values) = (act_order(kit, rng, 24, 201, CONFIG, "bfloat16") for _ in range(2))
    layer, other = (
        kit.ql.Linear(build_weight(WeightSpec(kit.framework, CONFIG, 24, 201, "bfloat16"), s))
        for s in (first, state)
    )
    kit.load(layer, other.state_dict())
    assert same_bytes(kit.state(layer._weight), {name: kit.array(t) for name, t in state.items()})
    assert_rank(kit, rng, pickle.loads(pickle.dumps(layer)), values)
    assert list(layer(kit.tensor(random(rng, (2, 0, 201), "bfloat16"))).shape) == [2, 0, 24]
    with pytest.raises(ValueError, match=r"x must have shape \[..., 201\]"):
        layer(kit.tensor(random(rng, (2, 256), "bfloat16")))
    with pytest.raises((RuntimeError, ValueError), match="weight_g_idx"):
        kit.load(kit.layer(random(rng, (24, 201), "bfloat16"), CONFIG), layer.state_dict())
    with pytest.raises((RuntimeError, ValueError), match="must name groups"):
        kit.load(layer, {**layer.state_dict(), "weight_g_idx": kit.tensor(np.full(201, -1, np.int32))})
    assert_holds(kit, layer, values)


def test_gradients_skip_the_padding(storage_kit, rng):
    kit = storage_kit
    state, values = act_order(kit, rng, 24, 256, CONFIG)
    options = {"act_order": True, "tp_rank": 1, "tp_size": 2, "reduce_results": False}
    layer = load(kit.parallel("Row", 256, 24, False, CONFIG, input_is_parallel=False, **options), state)
    x, weights = kit.trainable(random(rng, (3, 256))), random(rng, (3, 24))
    (layer(x) * kit.tensor(weights)).sum().backward()
    assert_product(kit.array(x.grad), weights, (values * (np.arange(256) >= 128)).T)


def test_quantized_input_is_right_or_refused(storage_kit, rng):
    kit, config = storage_kit, get_config("block_wise_fp8")
    state, values = quantized(kit, uneven(rng, (24, 384)), config)
    options = {"tp_rank": 1, "tp_size": 2, "reduce_results": False, "params_dtype": "bfloat16"}
    layer, x = load(kit.parallel("Row", 384, 24, False, config, **options), state), random(rng, (2, 3, 192))
    given, seen = quantized_input(kit, ACTIVATIONS["fp8_per_token"], x)
    assert_product(kit.array(layer(given)), seen, values[:, 192:], fp8_sums=kit.method == "cuda")
    with pytest.raises(ValueError, match="begins inside a group, so it takes floats"):
        layer(quantized_input(kit, ACTIVATIONS["fp8_per_group"], x)[0])
