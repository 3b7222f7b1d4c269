"""Tables, shared experts and placements that change after the layer is made."""

import numpy as np
import pytest

from shared_kernels.mapping import Routing
from tests.kits import random, same_bytes
from tests.layers.moe.mixtures import PARTS, Mixture, load
from tests.layers.parallel.rank import assert_close
from tests.ops import reference


def test_an_assigned_table_stays_its_owners(host_kit, rng):
    kit, mixture, bias = host_kit, Mixture(host_kit, rng, None, "float32"), random(rng, 4)
    layer = mixture.layer()
    keys = layer.state_dict().keys()
    layer.e_score_correction_bias = given = kit.framework.parameter(kit.tensor(bias))
    with pytest.raises(ValueError, match=r"must have shape \[4\]"):
        layer.e_score_correction_bias = given[:3]
    mixture.check(layer, correction=bias)
    assert kit.cast(layer, "bfloat16").state_dict().keys() == keys
    assert layer.e_score_correction_bias is given and same_bytes(kit.array(given), bias)


def test_assigned_shared_experts_are_added(host_kit, rng):
    kit, mixture = host_kit, Mixture(host_kit, rng, None, "float32")
    layer, (x, logits) = mixture.layer(), mixture.inputs(5)
    layer.shared_experts = shared = kit.layer(random(rng, (160, 160)), "wint8")
    ids, weights, _ = reference.route(logits, Routing(2, True))
    expected = mixture.expected(layer, x, ids, weights, addend=kit.array(shared(kit.tensor(x))))
    reference.assert_within(kit.array(layer(kit.tensor(x), kit.tensor(logits))), *expected)


@pytest.mark.parametrize("along", ["tp_rank", "ep_rank"])
def test_shared_experts_may_be_split_along_either_group(host_kit, rng, along):
    kit, mixture = host_kit, Mixture(host_kit, rng, None, "float32")
    linear, inputs = kit.float_linear(random(rng, (160, 160))), [*map(kit.tensor, mixture.inputs(5))]
    total, options = 0, {"tp_size": 2, "reduce_results": False}
    for ranks in ({"tp_rank": tp, "ep_rank": ep} for tp in range(2) for ep in range(2)):
        shared = kit.ql.RowParallelLinear.from_float(
            linear, None, tp_rank=ranks[along], input_is_parallel=False, **options
        )
        total += kit.array(mixture.layer(shared_experts=shared, ep_size=2, **ranks, **options)(*inputs))
    assert_close(total, kit.array(mixture.layer(shared_experts=linear)(*inputs)), "float32")


@pytest.mark.parametrize("name", [None, "static"])
def test_an_expert_that_moves_must_be_loaded_whole(host_kit, rng, name):
    kit, mixture = host_kit, Mixture(host_kit, rng, name)
    layer, inputs = mixture.fill(mixture.blank(log2phy=[0, 1, 2, 3])), [*map(kit.tensor, mixture.inputs(9))]
    before = kit.array(layer(*inputs))
    layer.log2phy = [0, 3, 2, 1]
    kit.cast(layer, "bfloat16")  # which finishes a load that is whole
    with pytest.raises(RuntimeError, match="expert 3, expert 1 since"):
        layer(*inputs)
    for part in PARTS:
        load(layer, part, 1, mixture.state(part, 1))
    with pytest.raises(RuntimeError, match="has not loaded expert 3 since log2phy changed"):
        layer(*inputs)
    for part in PARTS:
        for item, tensor in mixture.state(part, 3).items():
            with pytest.raises(RuntimeError, match=r"has not loaded .*expert 3"):
                layer(*inputs)
            load(layer, part, 3, {item: tensor})
    assert same_bytes(kit.array(layer(*inputs)), before)


def test_padding_in_the_token_table_takes_no_weight(host_kit, rng):
    kit, mixture = host_kit, Mixture(host_kit, rng, None)
    layer = mixture.layer(hash_indices_table=kit.tensor(np.int32([[1, -1], [4, 0]])))
    weights, _ = layer.select_experts(*map(kit.tensor, (*mixture.inputs(2), np.int32([0, 1]))))
    assert kit.array(weights).tolist() == [[1, 0], [0, 1]]


def test_a_broken_off_reload_leaves_nothing_for_the_next(host_kit, rng):
    mixture = Mixture(host_kit, rng, "wint8-g-1")
    layer = mixture.fill(mixture.blank())
    load(layer, "w2", 1, {"weight_scale": mixture.state("w2", 0)["weight_scale"]})
    layer.restore_weights_for_rl_loading()
    mixture.renew("w2", 1)
    load(layer, "w2", 1, mixture.state("w2", 1))
    mixture.assert_held(layer)
