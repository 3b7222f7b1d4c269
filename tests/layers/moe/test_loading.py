"""Loaders, ranks, reloads, state dicts and copies."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

from shared_kernels.dlpack import pointer
from shared_kernels.mapping import Routing
from tests import reference as formats
from tests.checks import ROOT
from tests.kits import random, same_bytes
from tests.layers.moe.mixtures import PARTS, Mixture, load
from tests.ops import reference

KINDS = [None, "wint4-g32-zeros", "block_wise_fp8", "static", "nvfp4-static"]


def addresses(layer):
    return [pointer(tensor) for tensor in layer.parameters() if 0 not in tensor.shape]


@pytest.mark.parametrize("name", KINDS)
def test_parts_keep_their_own_scales_and_reload_in_place(storage_kit, rng, name):
    mixture = Mixture(storage_kit, rng, name)
    layer = mixture.blank()
    names = [name for name, _ in layer.named_parameters()]
    mixture.check(mixture.fill(layer))
    assert set(names) == {key for key in layer.state_dict() if not key.endswith("weight_format")}

    before = addresses(layer)
    layer.restore_weights_for_rl_loading()
    for key in ("w3", 1), ("w2", 2):
        mixture.renew(*key)
        load(layer, *key, mixture.state(*key))
    mixture.assert_held(layer)
    mixture.check(layer)
    assert addresses(layer) == before


@pytest.mark.parametrize(
    ("name", "inner", "ranks"),
    [
        (None, 96, 2),
        ("block_wise_fp8", 192, 2),
        ("block-a16", 384, 2),
        ("wint4-g32-zeros", 75, 3),
        ("mxfp4", 96, 2),
        ("tensor_wise_fp8", 96, 2),
        ("nvfp4", 48, 2),
    ],
)
def test_tensor_parallel_ranks_hold_slices_of_the_whole(storage_kit, rng, name, inner, ranks):
    mixture = Mixture(storage_kit, rng, name, count=3, inner=inner)
    for rank in range(ranks):
        place = {"tp_rank": rank, "tp_size": ranks, "reduce_results": False}
        layer = mixture.fill(mixture.blank(**place))
        mixture.assert_held(layer)
        mixture.check(layer)
        assert same_bytes(storage_kit.state(mixture.layer(**place)), storage_kit.state(layer))
    mixture.assert_held(copy.deepcopy(layer))


@pytest.mark.parametrize(
    ("options", "held"),
    [
        ({"ep_rank": 1, "ep_size": 2}, [3, 4]),
        ({"ep_rank": 0, "ep_size": 2, "tp_rank": 1, "tp_size": 2}, [0, 1, 2]),
        ({"expert_map": [1, -1, -1, 2, 0]}, [4, 0, 3]),
        ({"expert_map": [4, 3, 2, 1, 0]}, [4, 3, 2, 1, 0]),
    ],
)
def test_experts_on_other_ranks_contribute_nothing(storage_kit, rng, options, held):
    mixture = Mixture(storage_kit, rng, "wint4-g32", count=5, inner=128)
    layer = mixture.fill(mixture.blank(reduce_results=False, **options))
    mixture.assert_held(layer, held)
    mixture.check(layer, expert_map=np.array([e if e in held else -1 for e in range(5)]))
    assert storage_kit.array(layer.expert_map)[held].tolist() == list(range(layer.local_num_experts))
    bias = storage_kit.tensor(mixture.biases["w2", 1])
    taken = layer.w2_bias.weight_loader(layer.w2_bias, bias, shard_id="w2", expert_id=1, return_success=True)
    assert taken is (1 in held)


def test_redundant_experts(storage_kit, rng):
    """Rank 1 has physical experts 3 to 5. Even tokens take the first copy, and odd ones the second."""
    kit, mixture = storage_kit, Mixture(storage_kit, rng, None)
    log2phy = kit.tensor(np.int64([[3, 3], [1, 4], [5, 2], [0, 0]]))
    layer = mixture.layer(
        num_redundant_experts=2, log2phy=log2phy, ep_rank=1, ep_size=2, reduce_results=False
    )
    for table, held in (
        (kit.array(log2phy), [0, 1, 2]),
        (np.int64([[0, 0], [1, 1], [2, 3], [4, 5]]), [2, 3, 3]),
    ):
        kit.framework.assign(log2phy, kit.tensor(table))
        mixture.assert_held(mixture.fill(layer), held)
        x, logits = mixture.inputs(9)
        ids, weights, _ = reference.route(logits, Routing(2, True))
        ids[table[ids, np.arange(9)[:, None] % 2] < 3] = -1
        y = kit.array(layer(kit.tensor(x), kit.tensor(logits)))
        reference.assert_within(y, *mixture.expected(layer, x, ids, weights))


def test_all_experts_load_at_once_with_fused_scales(host_kit, rng):
    kit, mixture = host_kit, Mixture(host_kit, rng, "tensor_wise_fp8", bias=False)
    states = {key: mixture.state(*key) for key in mixture.floats}
    codes, scales = (
        {key: kit.array(s[name]) for key, s in states.items()} for name in ("weight", "weight_scale")
    )
    layer = mixture.blank()
    layer.w13_weight.weight_loader(layer.w13_weight, kit.tensor(mixture.fused(codes, "w1", "w3")))
    layer.w13_weight.weight_loader(layer.w13_weight_scale, mixture.fused(scales, "w1", "w3").reshape(4, 2))
    layer.w2_weight_scale.weight_loader(layer.w2_weight_scale, mixture.fused(scales, "w2").reshape(4))
    layer.w2_weight.weight_loader(layer.w2_weight, mixture.fused(codes, "w2"))
    mixture.assert_held(layer)


def test_integer_scales_keep_the_dtype_that_they_come_in(host_kit, rng):
    mixture = Mixture(host_kit, rng, "wint4-g32", "float16")
    layer = mixture.fill(mixture.blank(params_dtype="bfloat16"))
    mixture.assert_held(layer)
    other = Mixture(host_kit, rng, "wint4-g32", "float32")
    with pytest.raises(ValueError, match="cannot hold it exactly"):
        load(layer, "w2", 0, {"weight_scale": other.state("w2", 0)["weight_scale"]})
    mixture.assert_held(layer)
    layer = mixture.fill(mixture.blank(scale_dtype="float32"))
    other.assert_held(other.fill(layer))


@pytest.mark.parametrize("name", KINDS)
def test_state_dicts_and_copies(storage_kit, rng, name):
    kit, mixture = storage_kit, Mixture(storage_kit, rng, name)
    layer, taker = mixture.fill(mixture.blank()), mixture.blank()
    before = addresses(taker)
    kit.load(taker, layer.state_dict())
    assert addresses(taker) == before
    others = [taker, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    state = kit.state(layer)
    for other in others:
        assert same_bytes(kit.state(other), state)
        mixture.check(other)
    for part in PARTS:
        mixture.renew(part, 0)
    for other in others:
        mixture.check(mixture.fill(other))
    assert same_bytes(kit.state(layer), state)


@pytest.mark.parametrize("name", [None, "wint4-g32-zeros", "static"])
def test_a_cast_keeps_codes_and_scales(host_kit, rng, name):
    kit, mixture, bias = host_kit, Mixture(host_kit, rng, name), random(rng, 4, scale=0.1)
    shared = kit.float_linear(np.zeros((160, 160), formats.dtype("bfloat16")))
    layer = mixture.layer(e_score_correction_bias=kit.tensor(bias), shared_experts=shared)
    kit.cast(layer, "float32")
    mixture.dtype = "float32"
    mixture.assert_held(layer)
    mixture.check(layer, correction=bias)
    kit.cast(layer, "float16")
    assert same_bytes(kit.array(layer.e_score_correction_bias), bias)
    assert kit.framework.dtype(layer.w2_bias) == kit.framework.dtype(shared.weight) == "float16"
    assert layer.w2_bias.weight_loader


@pytest.mark.parametrize("name", [None, "wint4-g32-zeros"])
def test_built_without_memory(host_kit, rng, name):
    kit, mixture = host_kit, Mixture(host_kit, rng, name)
    whole = mixture.layer()
    for fill in mixture.fill, lambda layer: kit.load(layer, whole.state_dict()):
        with kit.lib.device("meta") if kit.name == "torch" else kit.lib.LazyGuard():
            layer = mixture.blank(device=None)
        assert list(layer.state_dict()) == list(whole.state_dict()) and repr(layer)
        fill(layer)
        mixture.check(layer)


def test_a_dropped_layer_is_freed_at_once(host_kit, rng):
    gc.disable()
    try:
        projection = weakref.ref(Mixture(host_kit, rng, "mxfp4").layer()._weights()["w2_"])
        assert projection() is None
    finally:
        gc.enable()


def test_pickles_of_format_1_open(host_kit, monkeypatch):
    """Tensor-parallel rank 1 of 2, holding experts 2 and 0 of 3. Beside it are its inputs and its output."""
    saved = (ROOT / f"tests/data/moe-v1.{host_kit.name}.pickle").read_bytes()
    layer, x, logits, y = pickle.loads(saved)
    assert (layer.tp_rank, layer.quant_config.name, layer.activation) == (1, "wint4", "gelu")
    np.testing.assert_allclose(host_kit.array(layer(*map(host_kit.tensor, (x, logits)))), y, 1e-5, 1e-6)
    monkeypatch.setattr("qlayers._sharding.sharded.PICKLE_VERSION", 0)
    with pytest.raises(ValueError, match="newer qlayers"):
        pickle.loads(saved)
