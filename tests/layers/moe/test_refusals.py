"""Bad input gets an error that names its cause, and loses nothing."""

import copy

import numpy as np
import pytest

from tests.kits import random, same_bytes
from tests.layers.moe.mixtures import Mixture, load


def test_options(host_kit):
    kit = host_kit
    bias, shared = kit.tensor(np.zeros(4, np.float32)), kit.Module()
    partial = kit.parallel("Row", 12, 8, tp_rank=0, tp_size=3, reduce_results=False)
    for options, message in [
        ({"top_k": 5}, "top_k must be from 1 to the 4"),
        ({"hidden_size": 0}, "hidden_size must be a positive"),
        ({"activation": "relu"}, "activation must be one of"),
        ({"swiglu_limit": 0}, "swiglu_limit must be positive"),
        ({"scoring_func": "tanh"}, "scoring_func"),
        ({"use_grouped_topk": True}, "needs num_expert_group"),
        ({"num_expert_group": 2, "topk_group": 1}, "need use_grouped_topk"),
        ({"e_score_correction_bias": bias[:3]}, r"e_score_correction_bias must have shape \[4\]"),
        ({"e_score_correction_bias": bias, "custom_routing_function": print}, "would have no effect"),
        ({"hash_indices_table": kit.tensor(np.zeros((9, 3), np.int32))}, r"\[vocabulary, 2\]"),
        ({"tp_rank": 0, "tp_size": 5}, "intermediate_size=12 is not divisible by tp_size=5"),
        ({"ep_rank": 2, "ep_size": 2}, "ep_rank must be from 0 to 1"),
        ({"ep_rank": 0, "ep_size": 5}, "more than the 4 experts"),
        ({"expert_map": [0, 1, -1]}, r"expert_map must have shape \[4\]"),
        ({"expert_map": [0, 0, 1, -1]}, "once each"),
        ({"expert_map": [0, 1, -1, -1], "shared_experts": shared}, "needs ep_rank and ep_size"),
        ({"shared_experts": partial}, "leaves a sum over 3 ranks"),
        ({"log2phy": [0, 1, 2, 4]}, "must name experts 0 to 3"),
        ({"log2phy": [0, 1, 1, 3]}, "different experts to physical expert 1"),
        ({"params_dtype": "int8"}, "params_dtype must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            kit.ql.FusedMoE(
                **{"num_experts": 4, "top_k": 2, "hidden_size": 8, "intermediate_size": 12} | options
            )
    w = kit.tensor(np.zeros((4, 8, 8), np.float32))
    with pytest.raises(ValueError, match="w13, to match w2, must have shape"):
        kit.ql.FusedMoE.from_float(w, w, 2)


def test_calls(host_kit, rng):
    kit, mixture = host_kit, Mixture(host_kit, rng, None)
    layer, (x, logits) = mixture.layer(), map(kit.tensor, mixture.inputs(3))
    ids = kit.tensor(np.zeros((3, 4), np.int32))
    for arguments, options, message in [
        ((x,), {}, "give either router_logits"),
        ((x,), {"topk_ids": ids}, "give either router_logits"),
        ((x, logits), {"topk_ids": ids, "topk_weights": logits}, "give either router_logits"),
        ((x[:, :9], logits), {}, r"x must have shape \[..., 160\]"),
        ((logits, logits), {}, "x must have dtype bfloat16"),
        ((x, logits[:, :3]), {}, r"router_logits must have shape \[3, 4\]"),
        ((x, ids), {}, "router_logits must have dtype"),
        ((x,), {"topk_ids": logits, "topk_weights": logits}, "topk_ids must have dtype"),
        ((x,), {"topk_ids": ids, "topk_weights": logits[:2]}, "topk_weights must have shape"),
        (((x, x), logits), {}, "takes float activations"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(*arguments, **options)
    for place in {"tp_rank": 0, "tp_size": 2}, {"ep_rank": 0, "ep_size": 2}:
        with pytest.raises(RuntimeError, match="needs a process group"):
            mixture.layer(**place)(x, logits)
    layer.w2_bias = kit.framework.parameter(kit.framework.copy(layer.w2_bias))
    with pytest.raises(RuntimeError, match="w2_bias cannot be assigned"):
        layer(x, logits)


def test_loads(host_kit, rng):
    kit, mixture = host_kit, Mixture(host_kit, rng, "static")
    layer, inputs = mixture.blank(prefix="moe"), [*map(kit.tensor, mixture.inputs(3))]
    states = {key: mixture.state(*key) for key in mixture.floats}
    held_back = {name: states["w3", 2].pop(name) for name in ("weight_scale", "input_scale", "bias")}
    for key, state in states.items():
        load(layer, *key, state)
    with pytest.raises(RuntimeError, match="half loaded"):
        copy.deepcopy(layer)
    for name, tensor in held_back.items():
        with pytest.raises(RuntimeError, match=rf"moe has not loaded w13_{name} \(expert 2, shard 'w3'\)"):
            layer(*inputs)
        load(layer, "w3", 2, {name: tensor})

    before, floats = kit.state(layer), random(rng, (96, 160))
    spoiled = kit.weight(np.where(floats > 3, np.nan, floats))
    for tensor, shard_id, expert_id, message in [
        (kit.weight(floats), "w2", 0, "unknown shard id 'w2'"),
        (kit.weight(floats), 0, 0, "unknown shard id"),
        (kit.weight(floats), "w1", 4, "expert_id must be from 0 to 3"),
        (kit.weight(floats), "w1", None, "all 4 experts on its first axis"),
        (kit.weight(floats[1:]), "w1", 0, r"w13_weight \(expert 0, shard 'w1'\) must have shape"),
        (spoiled, "w1", 0, "holds NaN or inf"),
        ([1.0], "w1", 0, f"must be a {kit.name} tensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer.w13_weight.weight_loader(layer.w13_weight, tensor, "", shard_id, expert_id)
    other = Mixture(kit, rng, "wfp8afp8").layer().state_dict()
    partial = {key: tensor for key, tensor in layer.state_dict().items() if key != "w13_input_scale"}
    for state, message in (other, "weight_format says"), (partial, "together"):
        with pytest.raises((RuntimeError, ValueError), match=message):
            kit.load(layer, state)
    assert same_bytes(kit.state(layer), before)
    mixture.check(layer)
