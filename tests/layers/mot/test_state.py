"""Loading, reloading, copying and converting both experts."""

import copy
import pickle

import numpy as np
import pytest

from tests.checkpoints.files import holder
from tests.checks import CONFIGS, assert_product
from tests.kits import random, same_bytes
from tests.layers.mot.pairs import K, N, assert_routes, build, call, fill, loaded, split, stored
from tests.layers.parallel.loads import load
from tests.ops.reference import Expert
from tests.reference import dtype as numpy_dtype


def addresses(layer):
    return [p.data_ptr() for p in layer.parameters() if 0 not in p.shape]


def test_a_float_weight_is_held_once_and_loaded_in_parts(storage_kit, rng):
    kit = storage_kit
    layer = build(kit, "QKV", 256, 64, 2, 1, params_dtype="bfloat16", prefix="qkv")
    held, parts = (
        addresses(layer),
        {id: random(rng, (n, 256), "bfloat16") for id, n in zip("qkv", (128, 64, 64), strict=True)},
    )
    for id in "vq":
        load(layer, {"weight": kit.weight(parts[id])}, id)
    with pytest.raises(RuntimeError, match=r"qkv never loaded weight \(shard 'k'\)$"):
        layer.process_weights_after_loading()
    load(layer, {"weight": kit.weight(parts["k"])}, "k")
    whole, x = np.concatenate(list(parts.values())), random(rng, (3, 256), "bfloat16")
    assert_product(kit.array(layer(kit.tensor(x))[0]), x, np.float64(whole))
    for unready in layer.process_weights_after_loading, lambda: call(kit, layer, x, split(rng)):
        with pytest.raises(RuntimeError, match=r"qkv\.gen_exp never loaded weight"):
            unready()

    load(layer.gen_exp, {"weight": kit.weight(-whole)})
    layer.process_weights_after_loading()
    state = {name: kit.weight_array(tensor) for name, tensor in layer.state_dict().items()}
    assert same_bytes(state, {"weight": whole, "gen_exp.weight": -whole})
    assert same_bytes(kit.weight_array(layer.gen_exp.dequantized_weight()), np.float32(-whole))
    assert addresses(layer) == held and layer._weight.nbytes < 1.1 * whole.nbytes


@pytest.mark.parametrize("name", [None, "static"])
def test_reloading_is_in_place(storage_kit, rng, name):
    kit, (layer, experts) = storage_kit, loaded(storage_kit, rng, name, "bfloat16")
    assert_routes(kit, rng, layer, experts)
    held = addresses(layer)
    layer.restore_weights_for_rl_loading()
    state, experts[1] = stored(kit, rng, name, dtype="bfloat16")
    load(layer.gen_exp, state)
    layer.process_weights_after_loading()
    assert_routes(kit, rng, layer, experts)

    other, experts = loaded(kit, rng, name, "bfloat16")
    kit.load(layer, other.state_dict())
    assert_routes(kit, rng, layer, experts)
    assert addresses(layer) == held


@pytest.mark.parametrize("name", [None, "wint4-g128"])
def test_copies(layer_kit, rng, name):
    kit, (layer, experts) = layer_kit, loaded(layer_kit, rng, name, "bfloat16", (False, True))
    fresh = build(kit, "", K, N, False, True, quant_config=CONFIGS.get(name), params_dtype="bfloat16")
    kit.load(fresh, layer.state_dict())
    for twin in fresh, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_routes(kit, rng, twin, experts)
        assert_routes(kit, rng, twin, fill(kit, rng, twin, name))
    assert_routes(kit, rng, layer, experts)


@pytest.mark.parametrize("name", [None, "wint8-g-1"])
def test_casts(layer_kit, rng, name):
    kit, (layer, experts) = layer_kit, loaded(layer_kit, rng, name, "float16")
    kit.cast(layer, "float32")
    assert_routes(kit, rng, layer, experts, random(rng, (11, K)))
    kit.cast(layer, "bfloat16")
    narrow = numpy_dtype("bfloat16")
    experts = [
        Expert(e.weight if name else np.float64(e.weight.astype(narrow)), e.bias.astype(narrow))
        for e in experts
    ]
    assert same_bytes(kit.weight_array(layer.gen_exp.dequantized_weight()), np.float32(experts[1].weight))
    assert_routes(kit, rng, layer, experts, random(rng, (11, K), "bfloat16"))


@pytest.mark.parametrize("name", [None, "wint4-g128"])
def test_moves(layer_kit, rng, name):
    kit, (layer, experts) = layer_kit, loaded(layer_kit, rng, name, "bfloat16")
    state = kit.state(layer)
    assert layer.to("cpu").gen_exp.method.name == "cpu" and same_bytes(kit.state(layer), state)
    assert layer.to(kit.device).gen_exp.method.name == kit.method
    assert_routes(kit, rng, layer, experts)


@pytest.mark.parametrize("name", [None, "wint4-g128"])
def test_built_on_the_meta_device(torch_cpu, rng, name):
    assert_routes(torch_cpu, rng, *loaded(torch_cpu, rng, name, device="meta"))


def test_quantize_model_leaves_both_experts_alone(host_kit, rng):
    kit, (layer, experts) = host_kit, loaded(host_kit, rng, None)
    model = kit.ql.quantize_model(holder(kit, mot=layer, head=kit.float_linear(random(rng, (8, N)))), "wint8")
    assert model.head.quant_config and model.mot is layer and layer.gen_exp.quant_config is None
    assert_routes(kit, rng, layer, experts)
