"""Gradients against central differences of a forward pass in float64."""

from math import inf

import numpy as np
import pytest

from shared_kernels.epilogue import CURVES, Gate
from tests.kits import random, same_bytes
from tests.layers.moe.mixtures import Mixture
from tests.ops import reference

TOKENS, HIDDEN, INNER, COUNT = 7, 32, 64, 6
# Of the largest gradient. In 16 bits, about four roundings lie on each path.
TOLERANCE = {"float32": 2.0**-17, "float16": 2.0**-9, "bfloat16": 2.0**-6}
FAILURES = RuntimeError, OSError  # Paddle wraps what a backward pass raises.
OPTIONS = {
    "plain": {},
    "unnormalized": {"renormalize": False, "activation": "gelu"},
    "sigmoid": {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5, "activation": "gelu_tanh"},
    "groups": {"use_grouped_topk": True, "num_expert_group": 3, "topk_group": 2},
    "clamped": {"activation": "swigluoai", "swiglu_limit": 0.5},
    "on-input": {"apply_router_weight_on_input": True, "scoring_func": "sigmoid", "renormalize": False},
    "copies": {"log2phy": [[6, 1], [0, 0], [2, 2], [3, 3], [5, 5], [4, 4]], "num_redundant_experts": 1},
    "tp-rank": {"tp_rank": 1, "tp_size": 4, "reduce_results": False},
    "ep-rank": {"ep_rank": 1, "ep_size": 2, "reduce_results": False},
}


def small(kit, rng, name="wint8-g-1", dtype="float32"):
    return Mixture(kit, rng, name, dtype, COUNT, HIDDEN, INNER)


def routed(layer, logits, ids):
    scores = 1 / (1 + np.exp(-logits)) if layer.scoring_func == "sigmoid" else np.exp(logits)
    scores = scores if layer.scoring_func == "sigmoid" else scores / scores.sum(1, keepdims=True)
    weights = np.take_along_axis(scores, ids.clip(0), 1) * (ids >= 0)
    return layer.routed_scaling_factor * weights / (weights.sum(1, keepdims=True) if layer.renormalize else 1)


def forward(mixture, layer):
    """`f(x, ids, weights)` of the layer's share. The shifts are added to every expert's biases."""
    gate, held = Gate(layer.activation, layer.swiglu_limit or inf), layer._local_experts()
    experts = list(enumerate(zip(*mixture.experts(layer.tp_rank, layer.tp_size), strict=True)))

    def compute(x, ids, weights, shifts=(0, 0), only=None):
        y = np.zeros_like(x)
        for expert, (w13, w2) in experts:
            for token, choice in np.argwhere((ids == expert) & (expert in held) & (only in (None, expert))):
                weight = weights[token, choice]
                before, after = (weight, 1) if layer.apply_router_weight_on_input else (1, weight)
                sums = w13.weight @ x[token] * before + w13.bias.astype(float) + shifts[0]
                result = w2.weight @ reference.gated(gate, *np.split(sums, 2)) + shifts[1]
                y[token] += after * (result + (0 if w2.bias is None else w2.bias.astype(float)))
        return y

    return compute


def differences(function, at, grad):
    """Each token's gradient. Tokens are independent, so one call moves a column for all of them."""
    at, step = at.astype(float), 1e-6
    changes = [function(at + move) - function(at - move) for move in step * np.eye(at.shape[-1])]
    return np.stack([(change * grad.astype(float)).sum(1) for change in changes], 1) / (2 * step)


def assert_gradient(kit, tensor, expected, dtype="float32"):
    assert tensor.grad.dtype == tensor.dtype and expected.any()
    reference.assert_within(kit.array(tensor.grad), expected, TOLERANCE[dtype] * abs(expected).max())


def backward(kit, y, grad):
    (y.float() * kit.tensor(np.float32(grad))).sum().backward()


def check(mixture, layer, **arguments):
    kit, (x, logits) = mixture.kit, mixture.inputs(TOKENS)
    grad, leaves = random(mixture.rng, x.shape, mixture.dtype), [*map(kit.trainable, (x, logits))]
    y = layer(*leaves, **arguments)
    assert same_bytes(kit.array(y), kit.array(layer(kit.tensor(x), kit.tensor(logits), **arguments)))
    backward(kit, y, grad)
    ids, compute = kit.array(layer.select_experts(*leaves, **arguments)[1]), forward(mixture, layer)
    weights = routed(layer, logits.astype(float), ids)
    for_x = differences(lambda x: compute(x, ids, weights), x, grad)
    for_logits = differences(lambda at: compute(x.astype(float), ids, routed(layer, at, ids)), logits, grad)
    assert_gradient(kit, leaves[0], for_x, mixture.dtype)
    assert_gradient(kit, leaves[1], for_logits, mixture.dtype)


@pytest.mark.parametrize("options", OPTIONS)
def test_each_option(host_kit, rng, options):
    mixture = small(host_kit, rng, "wint4-g32-zeros")
    check(mixture, mixture.layer(3, **OPTIONS[options]))


@pytest.mark.parametrize(
    ("name", "dtype"), [(None, "float16"), ("mxfp4", "bfloat16"), ("block_wise_fp8", "bfloat16")]
)
def test_each_method(kit, rng, name, dtype):
    mixture = small(kit, rng, name, dtype)
    check(mixture, mixture.layer())


def test_a_slice_that_begins_inside_a_block(storage_kit, rng):
    mixture = Mixture(storage_kit, rng, "mxfp4", "float32", COUNT, HIDDEN, 80)
    layer = mixture.layer(tp_rank=1, tp_size=2, reduce_results=False)
    assert layer._sharded["w2_"].weight._places is not None
    check(mixture, layer)


def test_a_token_table_with_padding_and_repeats(host_kit, rng):
    kit, mixture = host_kit, small(host_kit, rng)
    layer = mixture.layer(3, hash_indices_table=kit.tensor(np.int32([[1, -1, 2], [4, 0, 4]])))
    check(mixture, layer, input_ids=kit.tensor(np.arange(TOKENS) % 2))


@pytest.mark.parametrize("name", ["w13_bias", "w2_bias"])
def test_a_bias_that_alone_needs_a_gradient(host_kit, rng, name):
    kit, mixture = host_kit, small(host_kit, rng)
    (x, logits), grad, found = map(kit.tensor, mixture.inputs(6)), random(rng, (6, HIDDEN)), []
    for routed in True, False:
        layer = mixture.layer()
        getattr(layer, name).requires_grad = True
        weights, ids = layer.select_experts(x, logits)
        backward(kit, layer(x, logits) if routed else layer(x, topk_ids=ids, topk_weights=weights), grad)
        found.append(kit.array(getattr(layer, name).grad))
    assert found[0].any() and np.array_equal(*found)


def test_given_choices_and_biases(host_kit, rng):
    kit, mixture = host_kit, small(host_kit, rng)
    layer, (x, _), grad = mixture.layer(), mixture.inputs(6), random(rng, (6, HIDDEN))
    ids, weights = np.int64([[0, 0], [1, 9], [-1, 2**40], [2, 0], [1, 2], [4, 1]]), random(rng, (6, 2))
    layer.w13_bias.requires_grad = layer.w2_bias.requires_grad = True
    leaf, given = kit.trainable(weights.reshape(2, 3, 2)), kit.tensor(ids.reshape(2, 3, 2))
    y = layer(kit.tensor(x.reshape(2, 3, -1)), topk_ids=given, topk_weights=leaf)
    backward(kit, y, grad.reshape(2, 3, -1))

    compute, x = forward(mixture, layer), x.astype(float)
    assert_gradient(kit, leaf, differences(lambda at: compute(x, ids, at), weights, grad).reshape(2, 3, 2))
    for index, bias in enumerate((layer.w13_bias, layer.w2_bias)):
        shifted = [
            lambda at, e=e, i=index: compute(x, ids, weights, (0, at) if i else (at, 0), e)
            for e in range(COUNT)
        ]
        zeros = np.zeros(bias.shape[1])
        assert_gradient(kit, bias, np.stack([differences(f, zeros, grad).sum(0) for f in shifted]))


def test_quantized_input_passes_gradients_to_the_router(host_kit, rng):
    kit, mixture = host_kit, small(host_kit, rng)
    layer, (x, logits), grad = mixture.layer(), mixture.inputs(TOKENS), random(rng, (TOKENS, HIDDEN))
    codes, scales = rng.integers(-127, 128, x.shape, np.int8), np.full((TOKENS, 1), 2.0**-6, np.float32)
    backward(kit, layer((kit.tensor(codes), kit.tensor(scales)), leaf := kit.trainable(logits)), grad)
    ids, compute, x = logits.argsort()[:, -2:], forward(mixture, layer), codes * scales.astype(float)
    assert_gradient(kit, leaf, differences(lambda at: compute(x, ids, routed(layer, at, ids)), logits, grad))


@pytest.mark.parametrize("activation", CURVES)
def test_a_token_of_zeros_has_a_finite_gradient(host_kit, rng, activation):
    kit, mixture = host_kit, Mixture(host_kit, rng, None, "float32", COUNT, HIDDEN, INNER, bias=False)
    x = kit.trainable(np.zeros((1, HIDDEN), np.float32))
    mixture.layer(activation=activation)(x, kit.tensor(random(rng, (1, COUNT)))).sum().backward()
    assert np.isfinite(kit.array(x.grad)).all()


def test_ranks_without_a_process_group_sum_to_the_whole(host_kit, rng):
    kit, mixture = host_kit, small(host_kit, rng)
    shared, inputs = kit.layer(random(rng, (HIDDEN, HIDDEN), scale=0.1), "wint8"), mixture.inputs(TOKENS)
    whole, parts = ([*map(kit.trainable, inputs)] for _ in range(2))
    grad, matrix = random(rng, (TOKENS, HIDDEN)), kit.weight_array(shared.dequantized_weight())
    backward(kit, mixture.layer()(*whole), grad)
    for rank in range(2):
        layer = mixture.layer(shared_experts=shared, ep_rank=rank, ep_size=2, reduce_results=False)
        backward(kit, layer(*parts), grad)
    assert_gradient(kit, parts[0], kit.array(whole[0].grad) + grad.astype(float) @ matrix)
    assert_gradient(kit, parts[1], kit.array(whole[1].grad))


@pytest.mark.parametrize("tokens", [0, 3])
def test_a_rank_that_has_no_tokens_gives_zeros(host_kit, rng, tokens):
    kit, mixture = host_kit, small(host_kit, rng)
    x, logits = mixture.inputs(tokens)
    leaves = kit.trainable(x), kit.trainable(logits + np.float32([20, 20, 20, 0, 0, 0]))
    mixture.layer(**OPTIONS["ep-rank"])(*leaves).sum().backward()
    for leaf in leaves:
        assert leaf.grad.shape == leaf.shape and not kit.array(leaf.grad).any()


def test_autocast_gives_gradients_in_the_inputs_dtype(torch_cpu, rng):
    mixture = small(torch_cpu, rng, dtype="bfloat16")
    layer, (x, logits), found = mixture.layer(), mixture.inputs(TOKENS), []
    for dtype in "bfloat16", "float32":
        torch_cpu.cast(layer, dtype).w2_bias.requires_grad = True
        with torch_cpu.lib.autocast("cpu"):
            layer(leaf := torch_cpu.trainable(x.astype(dtype)), torch_cpu.tensor(logits)).sum().backward()
        found.append([leaf.grad, layer.w2_bias.grad])
    assert all(wide.dtype == leaf.dtype and wide.equal(one.float()) for one, wide in zip(*found, strict=True))


@pytest.mark.parametrize("changed", [0, 1], ids=["x", "logits"])
def test_an_input_that_changed_in_place_is_refused(host_kit, rng, changed):
    mixture = small(host_kit, rng)
    inputs = [2 * host_kit.trainable(array) for array in mixture.inputs(3)]
    y = mixture.layer()(*inputs)
    inputs[changed].add_(inputs[changed].detach() * 2)
    with pytest.raises(FAILURES, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_second_derivative_is_refused(host_kit, rng):
    mixture = small(host_kit, rng)
    x, logits = map(host_kit.trainable, mixture.inputs(3))
    with pytest.raises(FAILURES, match="no second derivative"):
        host_kit.lib.autograd.grad(mixture.layer()(x, logits).sum(), x, create_graph=True)


@pytest.mark.full
def test_an_adapter_and_a_router_train(host_kit, rng):
    kit, mixture = host_kit, small(host_kit, rng)
    layer, x = mixture.layer(COUNT), kit.tensor(mixture.inputs(32)[0])
    change = random(rng, (HIDDEN, 2), scale=0.2) @ random(rng, (2, HIDDEN), scale=0.2)
    target = layer(x + x @ kit.tensor(change), x @ kit.tensor(random(rng, (HIDDEN, COUNT), scale=0.2)))
    down = kit.float_linear(random(rng, (2, HIDDEN), scale=0.2))
    up, router = (kit.float_linear(np.zeros(shape, np.float32)) for shape in ((HIDDEN, 2), (COUNT, HIDDEN)))
    parameters = [down.weight, up.weight, router.weight]
    if kit.name == "torch":
        optimizer = kit.lib.optim.Adam(parameters, 0.03)
    else:
        optimizer = kit.lib.optimizer.Adam(0.03, parameters=parameters)
    losses = []
    for _ in range(40):
        loss = ((layer(x + up(down(x)), router(x)) - target) ** 2).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad() if kit.name == "torch" else optimizer.clear_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10
