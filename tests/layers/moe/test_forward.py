"""Schemes, routing and gates, against the per-token float64 reference."""

import numpy as np
import pytest

from qlayers._config.config import activation_format
from qlayers._config.schemes import SCHEMES
from shared_kernels.epilogue import Gate
from shared_kernels.mapping import Routing
from tests import reference as formats
from tests.checks import cpu_quantize
from tests.kits import random, same_bytes
from tests.layers.moe.mixtures import Mixture, stacked
from tests.ops import reference

INTEGERS = {"wint4": "wint4-g128", "wint8": "wint8-g-1"}
EVERY_SCHEME = [None, "static", *(INTEGERS.get(name, name) for name in SCHEMES)]


def run(kit, layer, x, *arguments, **arrays):
    tensors = {name: kit.tensor(array) for name, array in arrays.items()}
    return kit.array(layer(kit.tensor(x), *map(kit.tensor, arguments), **tensors))


@pytest.mark.parametrize("name", EVERY_SCHEME)
def test_every_scheme(kit, rng, name):
    if kit.on_gpu and kit.method != "cuda" and name not in (None, "wint4-g128", "block_wise_fp8", "nvfp4"):
        pytest.skip("the mappings' own tests have every scheme on this back end")
    mixture = Mixture(kit, rng, name)
    layer = mixture.layer()
    assert layer.method.name == kit.method and layer.quant_config == mixture.config
    mixture.assert_held(layer)
    mixture.check(layer)


@pytest.mark.parametrize(
    ("name", "dtype", "hidden", "inner"),
    [
        ("block_wise_fp8", "bfloat16", 320, 192),
        ("mxfp8", "bfloat16", 352, 352),
        ("mxfp4", "float16", 352, 40),
    ],
)
def test_ragged_blocks_load_and_run(storage_kit, rng, name, dtype, hidden, inner):
    mixture = Mixture(storage_kit, rng, name, dtype, 3, hidden, inner)
    layer = mixture.fill(mixture.blank())
    mixture.assert_held(layer)
    mixture.check(layer)


def test_routing_options(kit, rng):
    mixture, bias = Mixture(kit, rng, None, count=12), random(rng, 12, scale=0.2)
    grouped = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
    mixture.check(mixture.layer(3, renormalize=False), routing=Routing(3))
    mixture.check(mixture.layer(3, **grouped), routing=Routing(3, True, "softmax", 4, 2))
    given = kit.tensor(np.zeros(12, np.float32))
    layer = mixture.layer(
        3, scoring_func="sigmoid", e_score_correction_bias=given, routed_scaling_factor=2.5, **grouped
    )
    kit.framework.assign(given, kit.tensor(bias))  # as when the router is loaded later
    mixture.check(layer, routing=Routing(3, True, "sigmoid", 4, 2, 2.5), correction=bias)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"activation": "gelu"}, {"gate": Gate("gelu")}),
        ({"activation": "gelu_tanh", "swiglu_limit": 0.5}, {"gate": Gate("gelu_tanh", 0.5)}),
        ({"activation": "swigluoai"}, {"gate": Gate("swigluoai", 7.0)}),
        ({"apply_router_weight_on_input": True}, {"weight_on_input": True}),
    ],
)
def test_gates(host_kit, rng, options, expected):
    mixture = Mixture(host_kit, rng, "wint8-g-1", "float32")
    mixture.biases = {key: bias * 10 for key, bias in mixture.biases.items()}  # past the limits
    mixture.check(mixture.layer(**options), **expected)


def test_choices_given_outright(kit, rng):
    """An expert with no tokens, all tokens on one expert, and ids that name none."""
    mixture = Mixture(kit, rng, "wint4-g128")
    layer, x, weights = mixture.layer(routed_scaling_factor=3), mixture.inputs(9)[0], random(rng, (9, 2))
    for ids in rng.integers(1, 4, (9, 2)), np.full((9, 2), 2, np.int32), rng.integers(-2, 7, (9, 2)):
        y = run(kit, layer, x, topk_ids=ids, topk_weights=weights)
        reference.assert_within(y, *mixture.expected(layer, x, ids, weights))


def test_a_custom_routing_function(host_kit, rng):
    kit, mixture = host_kit, Mixture(host_kit, rng, None, "float32")
    (x, logits), ids = mixture.inputs(5), rng.integers(0, 4, (5, 2))

    def choose(hidden_states, gating_output, topk, renormalize):
        assert same_bytes(kit.array(hidden_states), x) and (topk, renormalize) == (2, False)
        return gating_output[:, :2], kit.tensor(ids)

    layer = mixture.layer(custom_routing_function=choose, renormalize=False, routed_scaling_factor=2)
    reference.assert_within(run(kit, layer, x, logits), *mixture.expected(layer, x, ids, logits[:, :2] * 2))


def test_a_table_from_tokens_to_experts(kit, rng):
    mixture, table = Mixture(kit, rng, None), np.stack([rng.permutation(4)[:2] for _ in range(20)])
    layer = mixture.layer(
        hash_indices_table=kit.tensor(table), scoring_func="sigmoid", routed_scaling_factor=1.5
    )
    (x, logits), tokens = mixture.inputs(9), np.int64([3, 19, 0, 3, 7, 8, 11, 20, -1])
    scores = np.take_along_axis(1 / (1 + np.exp(-logits.astype(float))), ids := table[tokens % 20], 1)
    ids[-2:] = -1  # tokens that the table does not have
    expected, bounds = mixture.expected(layer, x, ids, 1.5 * scores / scores.sum(1, keepdims=True))
    reference.assert_within(run(kit, layer, x, logits, input_ids=tokens), expected, bounds)
    assert run(kit, layer, x[:0], logits[:0], input_ids=tokens[:0]).shape == (0, 160)
    with pytest.raises(ValueError, match="needs input_ids"):
        run(kit, layer, x, logits)


def test_forced_load_balancing(kit, rng):
    mixture = Mixture(kit, rng, None)
    layer, x, weights = (
        mixture.layer(enable_force_load_balance=True),
        mixture.inputs(9)[0],
        random(rng, (9, 2)),
    )
    y = run(kit, layer, x, topk_ids=np.zeros((9, 2), np.int64), topk_weights=weights)
    reference.assert_within(y, *mixture.expected(layer, x, np.arange(18).reshape(9, 2) % 4, weights))


def test_shared_experts(kit, rng):
    mixture = Mixture(kit, rng, "wint4-g128")
    shared = kit.layer(random(rng, (160, 160), "bfloat16", 0.1), "wint4")
    layer, (x, logits) = mixture.layer(shared_experts=shared), mixture.inputs(9)
    ids, weights, _ = reference.route(logits, Routing(2, True))
    expected = mixture.expected(layer, x, ids, weights, addend=run(kit, shared, x))
    reference.assert_within(run(kit, layer, x, logits), *expected)
    assert "shared_experts.weight_scale" in layer.state_dict()


@pytest.mark.parametrize("name", ["block_wise_fp8", "w8a8"])
def test_activations_that_come_quantized(kit, rng, name):
    mixture = Mixture(kit, rng, name)
    layer, (x, logits) = mixture.layer(), mixture.inputs(6)
    tensors = cpu_quantize(activation_format(mixture.config), x).present()
    given = tuple(kit.tensor(tensor.reshape(2, 3, -1)) for tensor in tensors)
    y = kit.array(layer(given, kit.tensor(logits.reshape(2, 3, -1))))
    assert same_bytes(y, run(kit, layer, x, logits).reshape(2, 3, -1))
    if not kit.on_gpu:
        wide = kit.array(layer(given, kit.tensor(logits.reshape(2, 3, -1)), out_dtype="float32"))
        ids, weights, _ = reference.route(logits, Routing(2, True))
        reference.assert_within(wide.reshape(6, -1), *mixture.expected(layer, np.float32(x), ids, weights))


def test_shapes_strides_and_a_spoiled_token(kit, rng):
    mixture = Mixture(kit, rng, "wfp8afp8")
    layer, (x, logits) = mixture.layer(), mixture.inputs(6)
    y = run(kit, layer, x, logits)
    assert same_bytes(run(kit, layer, x.reshape(2, 3, -1), logits.reshape(2, 3, -1)), y.reshape(2, 3, -1))
    assert same_bytes(kit.array(layer(kit.tensor(x.T).T, kit.tensor(logits.T).T)), y)
    assert run(kit, layer, x[0], logits[0]).shape == (160,)
    assert run(kit, layer, x.reshape(2, 3, -1)[:, :0], logits.reshape(2, 3, -1)[:, :0]).shape == (2, 0, 160)
    x[1, 5] = logits[4, 0] = np.nan
    spoiled = run(kit, layer, x, logits)
    assert np.isnan(np.float32(spoiled[[1, 4]])).all() and same_bytes(spoiled[[0, 2, 3, 5]], y[[0, 2, 3, 5]])


@pytest.mark.parametrize("name", ["wfp8afp8", "static"])
def test_a_zero_input_gives_the_bias(kit, rng, name):
    mixture = Mixture(kit, rng, name)
    w13, w2 = (stacked(kit, mixture.fused(mixture.floats, *parts)) for parts in (["w1", "w3"], ["w2"]))
    bias = kit.tensor(np.ones((4, 160), formats.dtype("bfloat16")))
    layer = kit.ql.FusedMoE.from_float(w13, w2, 2, mixture.config, w2_bias=bias)
    x, logits = mixture.inputs(9)
    assert (run(kit, layer, np.zeros_like(x), logits) == 1).all()


def test_the_frameworks_agree_to_the_bit(torch_cpu, paddle_cpu):
    found = []
    for kit in torch_cpu, paddle_cpu:
        mixture = Mixture(kit, np.random.default_rng(0), "block_wise_fp8")
        layer, (x, logits) = mixture.layer(), mixture.inputs(9)
        ids = np.int32(logits.argsort()[:, :2])
        found.append(kit.state(layer) | {"y": run(kit, layer, x, topk_ids=ids, topk_weights=logits[:, :2])})
    assert same_bytes(*found)


def test_a_compiled_model_gives_the_eager_result(torch_cpu, rng):
    kit, mixture = torch_cpu, Mixture(torch_cpu, rng, "wint4-g128")
    layer, inputs = mixture.layer(), mixture.inputs(5)
    compiled = kit.lib.compile(lambda x, logits: layer(-x, logits), backend="eager")
    assert same_bytes(run(kit, compiled, *inputs), run(kit, layer, -inputs[0], inputs[1]))
