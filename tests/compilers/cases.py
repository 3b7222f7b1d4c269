"""One of every kind of layer, with inputs for it. The other suites check their eager results."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tests.checks import CONFIGS
from tests.kits import random, same_bytes
from tests.layers.moe.mixtures import Mixture
from tests.layers.mot import pairs
from tests.layers.parallel.loads import act_order, load, quantized, uneven

N, K = pairs.N, pairs.K


class Case(NamedTuple):
    layer: Any
    extras: Callable[[int], list[np.ndarray]] = lambda tokens: []

    @property
    def inner(self):
        return getattr(self.layer, "layer", self.layer)

    def inputs(self, kit, rng, tokens, dtype="float32"):
        width = getattr(self.inner, "input_size_per_partition", K)
        return [kit.tensor(array) for array in (random(rng, (tokens, width), dtype), *self.extras(tokens))]


def linear(name):
    def build(kit, rng, dtype):
        return Case(kit.layer(uneven(rng, (N, K), dtype), CONFIGS.get(name), random(rng, N, dtype)))

    return build


def parallel(kind, name, outputs=N, **options):
    def build(kit, rng, dtype):
        config = CONFIGS.get(name)
        if options.get("act_order"):
            state, _ = act_order(kit, rng, N, K, config, dtype)
        else:
            state, _ = quantized(kit, uneven(rng, (N, K), dtype), config)
        layer = kit.parallel(kind, K, outputs, True, config, params_dtype=dtype, **options)
        return Case(load(layer, state | {"bias": kit.tensor(random(rng, N, dtype))}))

    return build


def mot(name, **options):
    def build(kit, rng, dtype):
        layer, _ = pairs.loaded(kit, rng, name, dtype, **options)
        return Case(layer, lambda tokens: pairs.split(rng, tokens, tokens // 3, 1))

    return build


def moe(name, placed=False, shared=False, **options):
    def build(kit, rng, dtype):
        tables = {"e_score_correction_bias": kit.tensor(random(rng, 4, scale=0.05))}
        if placed:
            tables["log2phy"] = kit.tensor(np.array([2, 0, 3, 1]))
        if shared:
            tables["shared_experts"] = kit.layer(uneven(rng, (K, K), dtype), CONFIGS["wint4-g32-zeros"])
        layer = Mixture(kit, rng, name, dtype, hidden=K).layer(**tables, **options)
        return Case(layer, lambda tokens: [random(rng, (tokens, 4))])

    return build


CASES = {
    "wint4": linear("wint4-g32-zeros"),
    "static": linear("static"),
    "float": linear(None),
    "merged": parallel("MergedColumn", "wint4-g32-zeros", [48, 24], skip_bias_add=True, return_bias=True),
    "act-order": parallel("Column", "wint4-g32-zeros", act_order=True),
    "cut-group": parallel("Row", "wint4-g32-zeros", tp_rank=1, tp_size=2, reduce_results=False),
    "mot": mot("wint4-g32-zeros"),
    "mot-float": mot(None, skip_bias_add=True, return_bias=True),
    "moe": moe("wint4-g32-zeros", shared=True, routed_scaling_factor=2.5, swiglu_limit=3.0),
    "moe-rank": moe(None, placed=True, ep_rank=1, ep_size=2, reduce_results=False),
}


def share_tables(layer, other):
    """No state dict holds them."""
    if hasattr(layer, "e_score_correction_bias"):
        layer.e_score_correction_bias = other.e_score_correction_bias


def first(result):
    return result[0] if isinstance(result, (tuple, list)) else result


def arrays(kit, result):
    results = result if isinstance(result, tuple | list) else [result]
    return {place: kit.array(tensor) for place, tensor in enumerate(results) if tensor is not None}


def assert_same(kit, got, expected):
    got, expected = arrays(kit, got), arrays(kit, expected)
    assert np.isfinite(expected[0].astype(float)).all() and expected[0].any()
    assert same_bytes(got, expected)


def gradients(kit, function, inputs, weights, biases=()):
    """Of x, of a router's logits and of the biases, for a weighted sum of the result."""
    inputs = [kit.trainable(kit.array(t)) if t.is_floating_point() else t for t in inputs]
    y = first(function(*inputs))
    (y * kit.tensor(weights[:, : y.shape[-1]])).sum().backward()
    found = [kit.array(tensor.grad) for tensor in (*inputs, *biases) if tensor.is_floating_point()]
    for bias in biases:
        bias.grad.detach().zero_()
    return found


def assert_same_gradients(kit, rng, case, function):
    layer, inner, inputs = case.layer, case.inner, case.inputs(kit, rng, 9)
    adds_bias = getattr(inner, "_adds_bias", True) and not getattr(inner, "skip_bias_add", False)
    biases = [p for name, p in layer.named_parameters() if name.endswith("bias") and adds_bias]
    for bias in biases:
        bias.requires_grad = True
    weights = random(rng, (9, max(N, K)))
    expected, got = (gradients(kit, f, inputs, weights, biases) for f in (layer, function))
    for one, other in zip(got, expected, strict=True):
        assert other.any()
        np.testing.assert_allclose(one, other, rtol=0, atol=2**-20 * abs(other).max())
