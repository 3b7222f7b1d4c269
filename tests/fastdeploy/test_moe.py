"""FastDeploy's FusedMoE, loaded in each of its ways."""

import numpy as np
import pytest

from qlayers._config.config import activation_format
from shared_kernels.epilogue import Gate
from shared_kernels.mapping import Routing
from tests.fastdeploy import layers as fd
from tests.fastdeploy.files import config_for, floats, oriented, quantized, rounded
from tests.kits import random
from tests.ops import reference

E, H, INNER = 4, 128, 192
SOFTMAX = Routing(2, True)
SHAPES = {"gate": (INNER, H), "up": (INNER, H), "down": (H, INNER)}


@pytest.fixture
def kit(paddle_cpu, monkeypatch):
    monkeypatch.setenv("FLAGS_weight_only_linear_arch", "80")
    return paddle_cpu


def check(kit, rng, layer, w13, w2, routing=SOFTMAX, correction=None):
    """`w13` and `w2` are what the rank should hold, in float64."""
    for held, expected in zip(layer.quantized.dequantized_weights(), (w13, w2), strict=True):
        np.testing.assert_array_equal(kit.array(held).swapaxes(1, 2), np.float32(expected))
    x, logits, hooked = random(rng, (7, H), "bfloat16"), random(rng, (7, E)), []
    ids, weights, _ = reference.route(logits, routing, correction)
    experts = ([reference.Expert(matrix) for matrix in stack] for stack in (w13, w2))
    numerics = reference.Numerics("bfloat16", activation_format(layer.quant_method.scheme))
    expected = reference.moe(x, ids, weights, *experts, Gate(), numerics)
    for hook in (None, lambda topk_ids: hooked.append(kit.array(topk_ids))):
        reference.assert_within(
            kit.array(layer(kit.tensor(x), lambda _: kit.tensor(logits), hook)), *expected
        )
    assert np.array_equal(hooked, [ids])


def from_state_dict(kit, rng, name, stored=False, **attributes):
    settings = fd.settings(config_for(kit, name, stored), "default", ranks=2, quantized=stored)
    layer, state, stacks = fd.build(fd.FusedMoE, settings, E, H, 2 * INNER, **attributes), {}, ([], [])
    for expert in range(layer.expert_id_offset, layer.expert_id_offset + E):
        shapes = {"up_gate_proj": (2 * INNER, H), "down_proj": (H, INNER)}
        for stack, (projection, shape) in zip(stacks, shapes.items(), strict=True):
            key = f"experts.{expert}.{projection}.weight"
            if stored:
                tensors, values = quantized(kit, rng, name, *shape)
                state[key], state[key + "_scale"] = tensors.values()
            else:
                state[key] = kit.weight(matrix := floats(rng, *shape))
                values = rounded(layer.quant_method.scheme, matrix)
            stack.append(values)
    layer.load_state_dict(state)
    assert not any("scale" in key for key in state)
    return layer, *stacks


@pytest.mark.parametrize(
    ("name", "stored"), [("wint8", False), ("wfp8afp8", False), ("wint4", True), ("block_wise_fp8", True)]
)
def test_from_a_state_dict(kit, rng, name, stored):
    check(kit, rng, *from_state_dict(kit, rng, name, stored, expert_id_offset=E))


@pytest.mark.parametrize(
    ("name", "stored", "format"),
    [
        ("wint4", False, "paddle"),
        ("block_wise_fp8", False, "torch"),
        ("wint8", True, "paddle"),
        ("block_wise_fp8", True, "torch"),
        ("block_wise_fp8", True, "paddle"),
    ],
)
def test_a_rank_takes_its_slice_through_the_loaders(kit, rng, name, stored, format):
    settings = fd.settings(config_for(kit, name, stored), format=format, rank=1, ranks=2)
    layer, tensors, values = fd.build(fd.FusedMoE, settings, E, H, INNER, expert_id_offset=1), [], {}
    for expert in range(E + 2):  # the first and the last are another layer's
        for part, shape in SHAPES.items():
            if stored:
                state, values[part, expert] = quantized(kit, rng, name, *shape, format)
            else:
                state = {"weight": oriented(kit, matrix := floats(rng, *shape), format)}
                values[part, expert] = rounded(layer.quant_method.scheme, matrix)
            start = "down_proj_" if part == "down" else "up_gate_proj_"
            tensors += [(start + key, t, {"shard_id": part, "expert_id": expert}) for key, t in state.items()]
    fd.load_weights(layer, [tensors[index] for index in rng.permutation(len(tensors))])
    own, experts = slice(INNER // 2, None), range(1, E + 1)
    w13 = [np.concatenate([values["gate", e][own], values["up", e][own]]) for e in experts]
    check(kit, rng, layer, w13, [values["down", e][:, own] for e in experts])


def test_experts_that_are_stacked_on_disk(kit, rng):
    layer = fd.build(fd.FusedMoE, fd.settings(config_for(kit, "wint8")), E, H, INNER)
    stacks = [[floats(rng, *shape) for _ in range(E)] for shape in ((2 * INNER, H), (H, INNER))]
    w13, w2 = (kit.tensor(np.swapaxes(stack, 1, 2)) for stack in stacks)
    with pytest.raises(RuntimeError, match=r"layers\.3\.experts has not loaded w2_weight"):
        fd.load_weights(layer, [("up_gate_proj_weight", w13, {"expert_id": None})])
    fd.load_weights(layer, [("down_proj_weight", w2, {"expert_id": None})])
    check(kit, rng, layer, *([rounded(layer.quant_method.scheme, m) for m in stack] for stack in stacks))


@pytest.mark.parametrize(
    ("attributes", "routing"),
    [
        ({"topk_method": "noaux_tc", "n_group": 2, "topk_group": 1}, Routing(2, False, "sigmoid", 2, 1, 2.5)),
        ({"topk_method": "noaux_tc", "renormalize": True}, Routing(2, True, "sigmoid", 1, 1, 2.5)),
        ({"n_group": 2, "topk_group": 1}, SOFTMAX),
    ],
)
def test_routing_follows_the_layer_and_its_bias(kit, rng, attributes, routing):
    layer, *stacks = from_state_dict(kit, rng, "wint8", routed_scaling_factor=2.5, **attributes)
    layer.gate_correction_bias = layer.create_parameter([1, E], dtype="float32")
    for correction in random(rng, (2, E), scale=0.3):
        layer.gate_correction_bias.set_value(correction[None])
        check(kit, rng, layer, *stacks, routing, correction)


def test_no_tokens_and_latent_projections(kit, rng):
    layer, *_ = from_state_dict(kit, rng, "wint8")
    empty = layer(kit.lib.zeros([0, H], "bfloat16"), None)
    assert (empty.shape, empty.dtype) == ([0, H], kit.lib.bfloat16)
    wide = kit.tensor(random(rng, (3, 2 * H), "bfloat16"))
    y = layer(wide, lambda x: x[:, -E:], None, lambda x: x[:, :H], lambda y: y[:, :5])
    assert np.array_equal(kit.array(y), kit.array(layer(wide[:, :H], lambda _: wide[:, -E:]))[:, :5])


def test_what_cannot_be_served_is_refused_while_building(kit):
    settings = fd.settings(config_for(kit, "wint8"), ranks=2)
    older = type("FusedMoE", (fd.FusedMoE,), {"__module__": "fastdeploy.model_executor.layers.moe.moe"})
    for kind, attributes, message in [
        (fd.FusedMoE, {"activation": "geglu"}, "not geglu"),
        (older, {}, "all-reduce"),
    ]:
        with pytest.raises(NotImplementedError, match=message):
            fd.build(kind, settings, E, H, INNER, **attributes)
