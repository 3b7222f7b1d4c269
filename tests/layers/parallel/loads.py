"""Checkpoints for the parallel layers, and a check of a rank against slices of the whole."""

import numpy as np

from qlayers import get_config
from qlayers._config.config import activation_format
from tests import reference
from tests.checks import assert_product, seen_input, stored_weight, sums_in_fp8
from tests.kits import random


def load(layer, state, shard_id=None):
    for name, tensor in state.items():
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, tensor, shard_id)
    return layer


def quantized(kit, weight, config):
    """The tensors that a checkpoint would hold for this array, and the float64 weight that they stand for."""
    q = kit.ql.quantize(kit.weight(weight), config)
    return q.state_dict(), stored_weight(kit.state(q), config, weight.shape[1]) if config else weight.astype(
        float
    )


def uneven(rng, shape, dtype="float32", scale=0.05):
    """Weights whose every block has another scale, so that a neighbour's would show."""
    rows, columns = (2 ** rng.uniform(-2, 2, -(-side // 16)).repeat(16)[:side] for side in shape)
    return (random(rng, shape, scale=scale) * rows[:, None] * columns).astype(reference.dtype(dtype))


def act_order(kit, rng, n, k, config, dtype="float32"):
    """The same for GPTQ's act-order: the columns are quantized in one order, and stored in another."""
    state, values = quantized(kit, uneven(rng, (n, k), dtype), config)
    config, order = get_config(config), rng.permutation(k)
    element = reference.Element(
        config.element, int(config.element[3:]), kit.framework.dtype(state["weight"]), 0, 0
    )
    codes = reference.pack(element, reference.unpack(element, kit.array(state["weight"]), k)[:, order])
    g_idx = (order // config.group_size).astype(np.int32)
    return state | {"weight": kit.tensor(codes), "weight_g_idx": kit.tensor(g_idx)}, values[:, order]


def assert_holds(kit, layer, weight):
    np.testing.assert_array_equal(kit.weight_array(layer.dequantized_weight()), weight.astype(np.float32))


def assert_rank(kit, rng, layer, weight, bias=None, tokens=5, before=0):
    """The layer holds exactly `weight`, and multiplies by it. `before` columns belong to earlier ranks."""
    assert_holds(kit, layer, weight)
    config, x = layer.quant_config, random(rng, (tokens, weight.shape[1]), layer._input_dtype)
    y, seen = kit.array(layer(kit.tensor(x))), x
    if config and (format := activation_format(config)):
        # Blocks of activations stay where the whole layer has them, if the weight's do.
        skipped = before % format.block[1] if format.block[1] > 0 and config.group_size > 0 else 0
        static = {"input_scale": np.float32([config.input_scale])} if config.input_scale else {}
        seen = seen_input(static, config, np.pad(x, [(0, 0), (skipped, 0)]))[:, skipped:]
    fp8_sums = sums_in_fp8(layer.method.name, config)
    assert_product(y, seen, weight, bias, kit.on_gpu, fp8_sums)
    return y
