"""Casts, moves, copies and state dicts keep codes and scales."""

import copy
import pickle
import warnings

import numpy as np
import pytest

from qlayers._weight import weight as _weight
from tests.checks import CONFIGS, ROOT, assert_layer
from tests.kits import random, same_bytes

CONFIG = CONFIGS["wint4-g64-zeros"]


@pytest.fixture
def make(kit, rng):
    def make(config=CONFIG, dtype="float32", k=200):
        return kit.layer(random(rng, (70, k), dtype, 0.05), config, random(rng, 70, dtype))

    return make


def weights(kit, layer):
    return {name: array for name, array in kit.state(layer).items() if not name.endswith("bias")}


@pytest.mark.parametrize("name", ["wint4-g64-zeros", "static", "block_wise_fp8", "nvfp4"])
def test_casts_change_only_inputs_and_bias(kit, rng, make, name):
    model = kit.nn.Sequential(make(CONFIGS[name]))
    before = weights(kit, model)
    casts = [
        ("float16", model.half),
        ("bfloat16", lambda: kit.cast(model, "bfloat16")),
        ("float32", model.float),
    ]
    for dtype, cast in casts:
        cast()
        assert same_bytes(weights(kit, model), before)
        assert kit.state(model)["0.bias"].dtype.name == dtype
        for tokens in (2, 20):
            assert_layer(kit, model[0], random(rng, (tokens, 200), dtype))


@pytest.mark.parametrize(
    "config", [CONFIG, CONFIGS["static"], "nvfp4", None], ids=["wint4", "fp8", "nvfp4", "float"]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["copy", "pickle"]
)
def test_copies_are_equal_and_independent(kit, rng, make, duplicate, config, dtype):
    layer, x = make(config, dtype), kit.tensor(random(rng, (3, 200), dtype))
    state, y = kit.state(layer), kit.array(layer(x))
    twin = duplicate(layer)
    kit.load(layer, make(config, dtype).state_dict())
    assert not same_bytes(kit.array(layer(x)), y)
    assert same_bytes(kit.state(twin), state) and same_bytes(kit.array(twin(x)), y)


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_moving_prepacks_and_comes_back_exactly(gpu_kit, rng, config):
    linear = gpu_kit.float_linear(random(rng, (131, 333), "float16"), random(rng, 131, "float16")).to("cpu")
    layer = gpu_kit.ql.Linear.from_float(linear, config)
    state = gpu_kit.state(layer)
    assert layer.to(gpu_kit.device).method.name == gpu_kit.method and same_bytes(gpu_kit.state(layer), state)
    assert_layer(gpu_kit, layer, random(rng, (2, 333), "float16"))
    assert layer.to("cpu").method.name in ("cpu", "framework") and same_bytes(gpu_kit.state(layer), state)


def test_a_state_dict_loads_in_place_through_a_parent(kit, rng, make):
    source, target = kit.nn.Sequential(make()), kit.nn.Sequential(make())
    addresses = [tensor.data_ptr() for tensor in target[0]._weight._resident.present()]
    assert_layer(kit, target[0], random(rng, (2, 200)))
    assert tuple(kit.load(target, source.state_dict())) == ([], [])
    assert same_bytes(kit.state(target), kit.state(source))
    assert addresses == [tensor.data_ptr() for tensor in target[0]._weight._resident.present()]
    assert_layer(kit, target[0], random(rng, (2, 200)))


def test_scales_of_another_dtype_load_unrounded(kit, rng, make):
    source, target = kit.cast(make(dtype="float32"), "bfloat16"), make(dtype="bfloat16")
    kit.load(target, source.state_dict())
    assert same_bytes(kit.state(target), kit.state(source))
    assert_layer(kit, target, random(rng, (9, 200), "bfloat16"))


@pytest.mark.parametrize("other", [CONFIGS["wint8-g32-zeros"], CONFIGS["wint8-g64"], None], ids=str)
def test_a_state_dict_of_another_config_is_refused_whole(kit, make, other):
    target = kit.nn.Sequential(make(CONFIGS["wint8-g64-zeros"], k=70))
    before = weights(kit, target)
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises((RuntimeError, ValueError), match=r"0\.weight_"),
    ):
        kit.load(target, kit.nn.Sequential(make(other, k=70)).state_dict())
    assert same_bytes(weights(kit, target), before)


@pytest.mark.parametrize(
    "saved, own",
    [
        ("wint4-g64-zeros", "wint4-g64"),
        ("static", "tensor_wise_fp8"),
        ("e2m3-a6", "mxfp6"),
        ("wfp8", "wint8-g-1"),
        ("wint8-g-1", "wfp8"),
    ],
)
def test_formats_that_look_alike_are_told_apart(kit, make, tmp_path, saved, own):
    kit.lib.save(kit.nn.Sequential(make(CONFIGS[saved])).state_dict(), str(tmp_path / "state"))
    target = kit.nn.Sequential(make(CONFIGS[own]))
    before = weights(kit, target)
    with pytest.raises((RuntimeError, ValueError), match=r"0\.weight_format says"):
        kit.load(target, kit.lib.load(str(tmp_path / "state")))
    assert same_bytes(weights(kit, target), before)


def test_zero_points_are_not_dropped_from_a_dict_with_no_stamp(kit, make):
    with pytest.raises((RuntimeError, ValueError), match="weight_zero_point"):
        kit.load(make(CONFIGS["wint4-g64"]), make()._weight.state_dict())


def test_a_loaded_input_scale_is_checked_and_shown(kit, make):
    layer = make(CONFIGS["static"])
    kit.load(layer, make({**layer.quant_config.to_dict(), "input_scale": 0.5}).state_dict())
    assert layer.quant_config.input_scale == 0.5
    with pytest.raises((RuntimeError, ValueError), match="input_scale must be a positive"):
        kit.load(layer, {**layer.state_dict(), "input_scale": kit.tensor(np.zeros(1, np.float32))})


@pytest.mark.parametrize("name", ["wint4-g64-zeros", "static", "block-pow2", "nvfp4"])
def test_files_of_the_framework_round_trip(kit, make, tmp_path, name):
    source, target = make(CONFIGS[name], "bfloat16"), make(CONFIGS[name], "bfloat16")
    kit.lib.save(source.state_dict(), str(tmp_path / "state"))
    kit.load(target, kit.lib.load(str(tmp_path / "state")))
    assert same_bytes(kit.state(target), kit.state(source))


def test_pickles_of_format_1_open(cpu_kit):
    layer = pickle.loads((ROOT / f"tests/data/linear-v1.{cpu_kit.name}.pickle").read_bytes())
    assert layer.quant_config == CONFIGS["wint4-g32-zeros"]
    y = layer(cpu_kit.tensor(np.eye(16, dtype=np.float32)))
    assert cpu_kit.array(y).T.tolist() == [[k - 3 + 0.5 for k in range(16)], [-2 * k - 1 for k in range(16)]]


def test_a_newer_pickle_is_refused(cpu_kit, rng, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_weight, "PICKLE_VERSION", 99)
        saved = pickle.dumps(cpu_kit.layer(random(rng, (2, 32)), "wint8"))
    with pytest.raises(ValueError, match="format 99"):
        pickle.loads(saved)
