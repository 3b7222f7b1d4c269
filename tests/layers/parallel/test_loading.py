"""Loading, reloading, and all that a layer goes through in between."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

from qlayers._config.config import weight_format
from tests import reference
from tests.checks import CONFIGS, ROOT
from tests.kits import random, same_bytes
from tests.layers.parallel.loads import act_order, assert_holds, assert_rank, load, quantized, uneven

SECOND = {"tp_rank": 1, "tp_size": 2}
INT4 = CONFIGS["wint4-g64-zeros"]


@pytest.fixture
def kit(storage_kit):
    return storage_kit


def addresses(layer):
    maps = [t for name in ("_sources", "_places") if (t := getattr(layer._weight, name, None)) is not None]
    return [(id(t), t.data_ptr()) for t in [*layer.parameters(), *maps]]


def checkpoint(kit, rng, name, n, k, dtype="bfloat16"):
    if name == "act":
        return act_order(kit, rng, n, k, INT4, dtype)
    return quantized(kit, uneven(rng, (n, k), dtype), name and CONFIGS[name])


def second_row_rank(kit, name, n, k, **options):
    config = INT4 if name == "act" else name and CONFIGS[name]
    options = {"params_dtype": "bfloat16", "act_order": name == "act", **SECOND, **options}
    return kit.parallel("Row", k, n, quant_config=config, reduce_results=False, **options)


RELOADED = [("mxfp4", 192), ("mxfp8", 96), ("block_wise_fp8", 384), ("static", 96), ("act", 256), (None, 96)]


@pytest.mark.parametrize("name, k", RELOADED)
def test_a_reload_keeps_every_parameter_and_address(kit, rng, name, k):
    layer = second_row_rank(kit, name, 24, k, bias=True)
    parameters, before = dict(layer.named_parameters()), addresses(layer)
    for _ in range(2):
        state, values = checkpoint(kit, rng, name, 24, k)
        assert [*parameters] == [*state, "bias"]
        layer.restore_weights_for_rl_loading()
        for key, tensor in (state | {"bias": kit.tensor(random(rng, 24))}).items():
            parameters[key].weight_loader(parameters[key], kit.framework.copy(tensor, "cpu"))
        for _ in range(2):
            layer.process_weights_after_loading()
        assert addresses(layer) == before and not layer._stage.pieces
        assert_rank(kit, rng, layer, values[:, k // 2 :], before=k // 2)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("name, k", RELOADED)
def test_a_captured_graph_sees_a_reload(cuda_kit, rng, name, k, tokens):
    kit, torch = cuda_kit, cuda_kit.lib
    layer = load(second_row_rank(kit, name, 24, k), checkpoint(kit, rng, name, 24, k)[0])
    x, graph = kit.tensor(random(rng, (tokens, k // 2), "bfloat16")), torch.cuda.CUDAGraph()
    old, before = layer(x), addresses(layer)
    with torch.cuda.graph(graph):
        y = layer(x)
    state, values = checkpoint(kit, rng, name, 24, k)
    layer.restore_weights_for_rl_loading()
    load(layer, state).process_weights_after_loading()
    graph.replay()
    assert addresses(layer) == before and torch.equal(y, layer(x)) and not torch.equal(y, old)
    assert_rank(kit, rng, layer, values[:, k // 2 :], tokens=tokens, before=k // 2)


@pytest.mark.parametrize("name", ["wint4-g64-zeros", "nvfp4", "block-a16", "static", None])
def test_parts_that_are_not_reloaded_stay(kit, rng, name):
    layer = kit.parallel(
        "QKV", 128, 32, 4, 2, quant_config=name and CONFIGS[name], params_dtype="bfloat16", **SECOND
    )
    values = {}
    for ids in ("qkv", "", "k", "qv"):
        layer.restore_weights_for_rl_loading()
        for id in ids:
            state, values[id] = checkpoint(kit, rng, name, 128 if id == "q" else 64, 128)
            load(layer, state, id)
        layer.process_weights_after_loading()
        assert_holds(kit, layer, np.concatenate([np.split(part, 2)[1] for part in values.values()]))


def test_scales_of_another_dtype_stay_exact_and_in_place(kit, rng):
    layer, wide = (second_row_rank(kit, "wint4-g64", 8, 256, scale_dtype=d) for d in (None, "float32"))
    collected, before = layer.weight_scale, addresses(wide)
    for dtype in ("bfloat16", "float16", "float32"):
        state, values = checkpoint(kit, rng, "wint4-g64", 8, 256, dtype)
        assert_holds(kit, load(wide, state), values[:, 128:])
        assert addresses(wide) == before

    seen = []
    for _ in range(2):  # the first load settles the dtype
        state, values = checkpoint(kit, rng, "wint4-g64", 8, 256, "float16")
        collected.weight_loader(collected, state.pop("weight_scale"))
        assert_rank(kit, rng, load(layer, state), values[:, 128:])
        seen.append(addresses(layer))
    with pytest.raises(ValueError, match=r"float16 scales cannot hold it exactly.*scale_dtype='float32'"):
        load(layer, {"weight_scale": random(rng, (8, 4))})
    assert_holds(kit, layer, values[:, 128:])
    load(layer, {"weight": kit.weight(uneven(rng, (8, 256)))})
    assert seen == 2 * [addresses(layer)]


@pytest.mark.parametrize("name", ["act", "block_wise_fp8", "static", None])
def test_loaders_survive_casts_moves_and_copies(kit, rng, name):
    state, values = checkpoint(kit, rng, name, 24, 384, "float16")
    layer = load(second_row_rank(kit, name, 24, 384, bias=True, params_dtype="float16"), state)
    load(layer, {"bias": random(rng, 24)})
    changes = [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: m.to("cpu").to(kit.device)]
    for change in [*changes, lambda m: kit.cast(m, "float32")]:
        original, kept, layer = layer, values, change(layer)
        assert_holds(kit, layer, values[:, 192:])
        state, values = checkpoint(kit, rng, name, 24, 384, "float16")
        bias = random(rng, 24, "float16")
        assert_rank(kit, rng, load(layer, state | {"bias": bias}), values[:, 192:], before=192)
        assert np.array_equal(kit.array(layer.bias), bias)
        if original is not layer:
            assert_holds(kit, original, kept[:, 192:])
    assert layer.params_dtype == kit.lib.float32


def test_a_layer_that_is_cast_or_copied_while_loading(kit, rng):
    weight = uneven(rng, (8, 64), "bfloat16")
    layer = kit.cast(kit.parallel("MergedColumn", 64, [4, 4], quant_config=INT4), "bfloat16")
    twin = copy.deepcopy(load(layer, {"weight": kit.weight(weight[:4])}, 0))
    assert_holds(kit, load(twin, {"weight": kit.weight(weight[4:])}, 1), quantized(kit, weight, INT4)[1])
    with pytest.raises(RuntimeError, match=r"never loaded weight \(shard 1\)"):
        layer.process_weights_after_loading()


@pytest.mark.parametrize("name", ["act", "block_wise_fp8", "nvfp4-static", None])
def test_a_rank_loads_its_own_state_dict(kit, rng, name):
    state, values = checkpoint(kit, rng, name, 24, 384)
    source, target = (kit.nn.Sequential(second_row_rank(kit, name, 24, 384, bias=True)) for _ in range(2))
    load(source[0], state | {"bias": random(rng, 24)})
    assert tuple(kit.load(target, source.state_dict())) == ([], [])
    assert same_bytes(kit.state(target), kit.state(source))
    assert_rank(kit, rng, target[0], values[:, 192:], before=192)


@pytest.mark.parametrize("route", ["loaders", "state dict", "to_empty"])
@pytest.mark.parametrize("name", ["act", "block_wise_fp8", None])
def test_built_on_the_meta_device_or_lazily(kit, rng, name, route):
    state, _ = checkpoint(kit, rng, name, 24, 384)
    state["bias"], x = kit.tensor(random(rng, 24)), kit.tensor(random(rng, (3, 192), "bfloat16"))
    eager = load(second_row_rank(kit, name, 24, 384, bias=True), state)
    with kit.lib.device("meta") if kit.name == "torch" else kit.lib.LazyGuard():
        layer = second_row_rank(kit, name, 24, 384, bias=True, device=None)
    parameters = dict(layer.named_parameters())
    assert [*layer.state_dict()] == [*eager.state_dict()] and [*parameters] == [*state]
    assert {kit.framework.device(parameter).platform for parameter in parameters.values()} == {"meta"}
    if route == "to_empty":
        layer.to_empty(device=kit.device) if kit.name == "torch" else [
            p.initialize() for p in layer.parameters()
        ]
    with pytest.raises(RuntimeError, match=r"never loaded weight, .*bias"):
        layer(x)
    if route == "state dict":
        saved = eager.state_dict()
        layer.load_state_dict(saved, assign=True) if kit.name == "torch" else kit.load(layer, saved)
        load(layer, {"bias": state["bias"]})
    else:
        for key, parameter in parameters.items():
            parameter.weight_loader(parameter, state[key])
    assert same_bytes(kit.state(layer), kit.state(eager)) and same_bytes(
        kit.array(layer(x)), kit.array(eager(x))
    )


@pytest.mark.parametrize("name", ["wint4-g64-zeros", "block_wise_fp8", "wint8-g-1"])
def test_a_window_of_a_part_is_enough(host_kit, rng, name):
    kit, format = host_kit, weight_format(CONFIGS[name], "float32")
    state, values = checkpoint(kit, rng, name, 24, 420)
    layer = second_row_rank(kit, None, 24, 420)
    layer._adopt(CONFIGS[name])
    window = layer._shard.window(0, format)
    first = window.columns.start
    assert 0 < first < 210
    for key, tensor in state.items():
        skipped = first * format.element.bits // 8 if key == "weight" else max(first // format.block[1], 0)
        layer._load(key, kit.array(tensor)[:, skipped:], None, window)
    assert_holds(kit, layer, values[:, 210:])


def test_a_layer_keeps_no_checkpoint_tensor_and_is_freed_when_dropped(kit, rng):
    state, values = checkpoint(kit, rng, "wint8-g-1", 8, 64)
    layer = load(kit.parallel("Replicated", 64, 8, quant_config="wint8"), state)
    state["weight"].zero_()
    assert_holds(kit, layer, values)
    gc.disable()
    try:
        reference, layer = weakref.ref(layer), None
        assert reference() is None
    finally:
        gc.enable()


def test_floats_can_be_filled_without_a_loader(host_kit, rng):
    layer, weight, bias = host_kit.parallel("Column", 16, 8, True), random(rng, (8, 16)), random(rng, 8)
    host_kit.framework.assign(layer.weight, host_kit.weight(weight))
    host_kit.framework.assign(layer.bias, host_kit.tensor(bias))
    assert_rank(host_kit, rng, layer, weight.astype(float), bias)


@pytest.mark.parametrize("skip", [False, True])
def test_a_bias_is_added_or_returned(host_kit, rng, skip):
    bias, options = random(rng, 8), {"skip_bias_add": skip, "return_bias": True, **SECOND}
    linear = host_kit.float_linear(random(rng, (8, 16)), bias)
    y, returned = host_kit.ql.ColumnParallelLinear.from_float(linear, "wint8", **options)(
        host_kit.tensor(np.zeros(16, np.float32))
    )
    assert np.array_equal(host_kit.array(y), bias[4:] * (not skip))
    assert same_bytes(host_kit.array(returned), bias[4:]) if skip else returned is None


def test_pickles_of_format_2_open(host_kit):
    """Rank 1 of 2 of a layer with K = 80, so it begins 8 columns into its second group of 32."""
    layer = pickle.loads((ROOT / f"tests/data/row-parallel-v2.{host_kit.name}.pickle").read_bytes())
    codes, scales = np.arange(160).reshape(2, 80) % 13 - 6, np.float32([[1, 2, 4], [8, 16, 32]])
    for factor in (1, 3):
        y = layer(host_kit.tensor(np.eye(40, dtype=np.float32)))
        assert np.array_equal(host_kit.array(y).T, (factor * codes * scales.repeat(32, 1)[:, :80])[:, 40:])
        packed = reference.pack(weight_format(INT4, "float32").element, codes + 8)
        load(layer, {"weight": packed, "weight_scale": 3 * scales})
