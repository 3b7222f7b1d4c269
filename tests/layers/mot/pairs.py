"""MoT layers with random experts, and their check against the per-token float64 reference."""

import numpy as np

from qlayers._config.config import activation_format
from tests.checks import CONFIGS
from tests.kits import random
from tests.layers.parallel.loads import load, quantized, uneven
from tests.ops import reference
from tests.ops.experts import numerics
from tests.ops.reference import Expert

N, K = 72, 160


def build(kit, kind, *sizes, **options):
    name = f"MoT{kind}ParallelLinear" if kind else "MoTLinear"
    return getattr(kit.ql, name)(*sizes, **{"device": kit.device, **options})


def stored(kit, rng, name, n=N, k=K, dtype="float32", bias=True):
    """One expert as a checkpoint holds it, and in float64. Each has a static scale of its own."""
    config = CONFIGS[name] if name else None
    state, values = quantized(kit, uneven(rng, (n, k), dtype), config)
    expert = Expert(values, random(rng, n, dtype) if bias else None)
    if bias:
        state["bias"] = kit.tensor(expert.bias)
    if config and config.input_scale:
        scale = np.float32([config.input_scale * rng.uniform(1, 8)])
        state["input_scale"], expert = kit.tensor(scale), expert._replace(input_scale=scale.item())
    return state, expert


def fill(kit, rng, layer, name):
    """Loads both experts of a layer of any rank. It returns them whole."""
    experts = []
    for one in layer, layer.gen_exp:
        sizes = one.output_size, one.input_size
        state, expert = stored(kit, rng, name, *sizes, one._input_dtype, one.bias is not None)
        load(one, state)
        experts.append(expert)
    return experts


def loaded(kit, rng, name, dtype="float32", biases=(True, True), n=N, k=K, **options):
    layer = build(kit, "", k, n, *biases, quant_config=CONFIGS.get(name), params_dtype=dtype, **options)
    return layer, fill(kit, rng, layer, name)


def split(rng, tokens=11, text=3, neither=2):
    order = rng.permutation(tokens)
    return order[:text], order[text + neither :]


def call(kit, layer, x, lists):
    return layer(kit.tensor(x), *map(kit.tensor, lists))


def expected(layer, experts, x, lists):
    """y, its bounds, and each token's expert."""
    results = []
    for one in layer, layer.gen_exp:
        rules = numerics(one._weight._engine, x.dtype.name)
        rules = rules._replace(activations=one.quant_config and activation_format(one.quant_config))
        results.append(reference.mot(x.reshape(-1, x.shape[-1]), lists, experts, rules))
    (*text, owners), (*vae, _) = results
    shape = *x.shape[:-1], len(experts[0].weight)
    return *(
        np.where(owners[:, None] == 1, b, a).reshape(shape) for a, b in zip(text, vae, strict=True)
    ), owners


def assert_routes(kit, rng, layer, experts, x=None, lists=None, y=None):
    x = random(rng, (11, layer.in_features), layer._input_dtype) if x is None else x
    lists = split(rng) if lists is None else lists
    y = call(kit, layer, x, lists) if y is None else y
    y = kit.array(y[0] if isinstance(y, tuple) else y)
    assert y.dtype == x.dtype
    reference.assert_within(y, *expected(layer, experts, x, lists)[:2])
    return y


def share(experts, rows=slice(None), columns=slice(None), bias=True):
    return [
        e._replace(
            weight=e.weight[rows][:, columns], bias=e.bias[rows] if bias and e.bias is not None else None
        )
        for e in experts
    ]
