"""What is wrong or missing is named, and costs nothing that was loaded before."""

import numpy as np
import pytest

from tests.checks import CONFIGS
from tests.kits import random, same_bytes
from tests.layers.parallel.loads import assert_holds, load, quantized, uneven


@pytest.fixture
def kit(host_kit):
    return host_kit


@pytest.mark.parametrize(
    "kind, arguments, options, message",
    [
        ("QKV", (576, 64, 9, 3), {}, "total_num_heads=9 is not divisible by tp_size=2"),
        ("QKV", (64, 8, 6, 3), {}, "total_num_kv_heads=3 and tp_size=2 must divide"),
        ("QKV", (64, 8, 6, 4), {}, "not a multiple of total_num_kv_heads=4"),
        ("MergedColumn", (64, [8, 7]), {}, r"output_sizes\[1\]=7 is not divisible"),
        ("MergedColumn", (64, 8), {}, "output_sizes must list"),
        ("Row", (63, 8), {}, "input_size=63 is not divisible"),
        ("Column", (0, 8), {}, "input_size must be a positive integer"),
        ("Column", (8, 8), {"tp_rank": 2}, "tp_rank must be from 0 to 1"),
        ("Column", (8, 8), {"tp_rank": None}, "needs a tp_rank"),
        ("Column", (8, 8), {"params_dtype": "int8"}, "params_dtype must be"),
        ("Column", (8, 8, False, "mxfp4"), {"act_order": True}, "act_order needs wint4 or wint8 with groups"),
    ],
)
def test_a_layer_that_cannot_be_built(kit, kind, arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kit.parallel(kind, *arguments, **{"tp_rank": 0, "tp_size": 2, **options})


def test_bad_tensors_leave_the_layer_as_it_was(kit, rng):
    weight = uneven(rng, (24, 128))
    state, values = quantized(kit, weight, CONFIGS["wint4-g64"])
    layer = kit.parallel("QKV", 128, 8, 1, quant_config=CONFIGS["wint4-g64"], act_order=True, prefix="qkv")
    load(layer, {"weight": kit.weight(weight)})
    weight[20, 3] = np.nan
    for name, tensor, shard_id, message in [
        ("weight", state["weight"], "gate", "unknown shard id 'gate'; qkv takes 'q', 'k', 'v', or None"),
        ("weight", state["weight"], 3, "unknown shard id 3"),
        ("weight", state["weight"], "k", r"qkv.weight \(shard 'k'\) must have shape \[8, 64\]"),
        ("weight", kit.weight(weight), None, "qkv.weight holds NaN or inf"),
        ("weight", kit.weight(weight.T), None, "must have shape"),
        ("weight", np.zeros((24, 64), np.int32), None, "must have dtype uint8 or"),
        ("weight", [[1.0]], None, f"must be a {kit.name} tensor"),
        ("weight_scale", np.full((24, 2), np.inf, np.float32), None, "qkv.weight_scale holds NaN or inf"),
        ("weight_g_idx", np.full(128, 2, np.int32), None, "must name groups 0 to 1"),
        ("weight_g_idx", np.zeros(128, np.int64), None, "puts 128 columns in group 0"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            load(layer, {name: tensor}, shard_id)
        assert_holds(kit, layer, values)

    load(layer, {"weight": state["weight"][:8], "weight_scale": state["weight_scale"][:8]}, "q")
    load(layer, {"weight_g_idx": np.arange(128) % 2}, "q")
    with pytest.raises(ValueError, match="must have the same weight_g_idx"):
        layer.process_weights_after_loading()


@pytest.mark.parametrize("left_out", ["weight", "weight_scale", "weight_outer_scale", "input_scale", "bias"])
def test_what_was_never_loaded_is_named(kit, rng, left_out):
    layer = kit.parallel("QKV", 32, 8, 1, 1, True, CONFIGS["nvfp4-static"])
    state = quantized(kit, uneven(rng, (8, 32)), CONFIGS["nvfp4-static"])[0] | {"bias": random(rng, 8)}
    for id in "qkv":
        load(layer, {name: t for name, t in state.items() if (name, id) != (left_out, "k")}, id)
    x = kit.tensor(random(rng, (2, 32)))
    for call in (layer.process_weights_after_loading, lambda: layer(x)):
        with pytest.raises(RuntimeError, match=rf"QKVParallelLinear never loaded {left_out} \(shard 'k'\)$"):
            call()
    assert np.isfinite(kit.array(load(layer, {left_out: state[left_out]}, "k")(x))).all()


def test_new_codes_never_meet_old_scales(kit, rng):
    (old, _), (new, values) = (quantized(kit, uneven(rng, (8, 32)), "wint8") for _ in range(2))
    layer = load(kit.parallel("Column", 32, 8, quant_config="wint8"), old)
    load(layer, {"weight": new["weight"]})
    for call in (layer.dequantized_weight, lambda: layer(kit.tensor(random(rng, 32)))):
        with pytest.raises(RuntimeError, match=r"half reloaded, and still needs weight_scale$"):
            call()
    assert_holds(kit, load(layer, {"weight_scale": new["weight_scale"]}), values)


@pytest.mark.parametrize("left", ["weight", "weight_scale"])
def test_a_reload_that_broke_off_can_begin_again(kit, rng, left):
    (old, kept), (broken, _), (new, values) = (
        quantized(kit, uneven(rng, (8, 32)), "wint8") for _ in range(3)
    )
    layer = load(kit.parallel("Column", 32, 8, quant_config="wint8"), old)
    load(layer, {left: broken[left]}).restore_weights_for_rl_loading()
    assert_holds(kit, layer, kept)
    assert_holds(kit, load(layer, {name: new[name] for name in sorted(new, key=left.__eq__)}), values)


def test_codes_that_were_cast_to_floats_never_lose_their_scales(kit, rng):
    state, values = quantized(kit, uneven(rng, (32, 32)), "wfp8")
    floats = {"weight": kit.tensor(kit.array(state["weight"]).astype(np.float32))}
    layer = load(kit.parallel("Column", 32, 32, quant_config="wfp8"), {"weight_scale": state["weight_scale"]})
    with pytest.raises(ValueError, match="weight is float, but a weight_scale came for it"):
        load(layer, floats)
    assert_holds(kit, load(layer, {"weight": state["weight"]}), values)


def test_a_state_dict_has_the_parts_that_a_forward_would_use(kit, rng):
    layer = kit.parallel("MergedColumn", 32, [8, 8], quant_config="wint8")
    load(layer, quantized(kit, uneven(rng, (16, 32)), "wint8")[0])
    part, _ = quantized(kit, uneven(rng, (8, 32)), "wint8")
    assert same_bytes(kit.state(load(layer, part, 1))["weight"][8:], kit.array(part["weight"]))


@pytest.mark.parametrize("name", ["wint4", "mxfp4", "nvfp4"])
def test_a_state_dict_with_nan_scales_is_refused(kit, rng, name):
    """Such as that of a layer that was never loaded."""
    layer = kit.layer(random(rng, (8, 32)), name)
    before = kit.state(layer)
    with pytest.raises((RuntimeError, ValueError), match="weight_scale holds NaN or inf"):
        kit.load(layer, kit.parallel("Replicated", 32, 8, quant_config=name).state_dict())
    assert same_bytes(kit.state(layer), before)


@pytest.mark.parametrize("kind, option", [("Row", "reduce_results"), ("Column", "gather_output")])
def test_an_exchange_needs_a_process_group(kit, rng, kind, option):
    layer = kit.parallel(kind, 8, 8, tp_rank=1, tp_size=2, **{option: True})
    load(layer, {"weight": random(rng, (8, 8))})
    with pytest.raises(
        RuntimeError, match=f"{option}=True needs a process group in which this is rank 1 of 2"
    ):
        layer(kit.tensor(random(rng, layer.in_features)))


@pytest.mark.parametrize("kind", ["Column", "Row"])
def test_the_state_dict_of_another_rank_is_refused(kit, rng, kind):
    state = quantized(kit, uneven(rng, (8, 32)), "wint8")[0]
    first, second = (
        load(kit.parallel(kind, 32, 8, False, "wint8", tp_rank=r, tp_size=2), state) for r in (0, 1)
    )
    before = kit.state(second)
    with pytest.raises((RuntimeError, ValueError), match="holds rank 0/2, but this layer holds rank 1/2"):
        kit.load(second, first.state_dict())
    assert same_bytes(kit.state(second), before)
