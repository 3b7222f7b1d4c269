"""What Paddle does differently off the CPU, checked on the CPU by watching the calls that are made."""

import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from qlayers._engines.fallback import decoder
from qlayers._framework.protocol import Device
from tests.checks import CONFIGS, assert_layer
from tests.kits import random, same_bytes

# Ops of Paddle's list for XPU3, by the names that it counts them under.
XPU_OPS = {
    *("elementwise_" + name for name in ("add", "sub", "mul", "div", "floordiv", "mod", "max", "min")),
    *("argsort", "assign", "cast", "concat", "cumsum", "empty", "equal", "exp", "expand_v2", "fill_any"),
    *("fill_constant", "fill_any_like", "gather", "gelu", "greater_than", "isfinite_v2", "less_than"),
    *(
        "logical_and",
        "logical_or",
        "matmul_v2",
        "reduce_all",
        "reduce_max",
        "reduce_sum",
        "reshape2",
        "scale",
    ),
    *("scatter", "set_value", "set_value_with_tensor", "slice", "strided_slice", "transpose2", "where"),
    *("unsqueeze2", "squeeze2", "view_dtype", "view_shape", "view_slice"),
    *("full_", "reshape", "uniform_random"),
}
SCHEMES = ["wint4-g32-zeros", "w8a8", "block_wise_fp8", "mxfp8", "e2m3-a6", "nvfp4-a4"]


@pytest.fixture
def kit(paddle_cpu, monkeypatch):
    monkeypatch.setenv("QLAYERS_METHOD", "framework")
    return paddle_cpu


@contextmanager
def flags(paddle, **values):
    before = paddle.get_flags(list(values))
    paddle.set_flags(values)
    try:
        yield
    finally:
        paddle.set_flags(before)


def every_kind_of_layer(kit, config, dtype="float16"):
    """The state dicts and outputs of a linear, a MoT and a MoE layer."""
    rng, ql, found = np.random.default_rng(0), kit.ql, {}
    weight, x = random(rng, (48, 64), dtype), kit.tensor(random(rng, (5, 64), dtype))
    linear = kit.layer(weight, config, random(rng, 48, dtype))
    mot = ql.MoTLinear(64, 48, bias=False, quant_config=config, params_dtype=dtype)
    for expert in (mot, mot.gen_exp):
        expert.weight.weight_loader(expert.weight, kit.weight(random(rng, (48, 64), dtype)))
    w13, w2 = (kit.tensor(random(rng, shape, dtype, 0.1)) for shape in ((3, 64, 64), (3, 32, 64)))
    biases = {f"{stem}_bias": kit.tensor(random(rng, (3, 64), dtype)) for stem in ("w13", "w2")}
    moe = ql.FusedMoE.from_float(w13, w2, 2, config, activation="gelu", **biases)
    lists = kit.tensor(np.array([0, 3])), kit.tensor(np.array([1, 2, 4]))
    logits = kit.tensor(random(rng, (5, 3)))
    for name, layer, *others in (["linear", linear], ["mot", mot, *lists], ["moe", moe, logits]):
        found[name] = kit.array(layer(x, *others))
        found |= {f"{name}.{key}": array for key, array in kit.state(layer).items()}
    return found | {"w13": kit.array(moe.dequantized_weights()[0])}


@pytest.mark.parametrize(("scheme", "method"), [("w8a8", "cpu"), *((s, "framework") for s in SCHEMES)])
def test_layers_do_without_strided_views(kit, monkeypatch, scheme, method):
    monkeypatch.setenv("QLAYERS_METHOD", method)
    monkeypatch.setattr(decoder, "SLICE_VALUES", 2000)
    expected = every_kind_of_layer(kit, CONFIGS[scheme])
    with flags(kit.lib, FLAGS_use_stride_kernel=False):
        assert same_bytes(every_kind_of_layer(kit, CONFIGS[scheme]), expected)


def test_a_checkpoint_loads_without_strided_views(kit, rng, tmp_path):
    def model():
        return kit.nn.Sequential(
            kit.float_linear(random(rng, (48, 64))), kit.float_linear(random(rng, (8, 48)))
        )

    saved, loaded = model(), model()
    kit.ql.quantize_model(saved, "fp8", skip="1")
    with flags(kit.lib, FLAGS_use_stride_kernel=False):
        kit.ql.save_checkpoint(saved, tmp_path)
        kit.ql.load_checkpoint(loaded, tmp_path)
    assert same_bytes(kit.state(loaded), kit.state(saved))


def test_framework_needs_only_ops_that_xpu_has(kit, monkeypatch):
    paddle, core, dtypes = kit.lib, kit.lib.base.core, set()
    gather, cast = paddle.gather, paddle._C_ops.cast
    monkeypatch.setattr(
        paddle, "gather", lambda t, *rest: dtypes.add(("gather", t.dtype)) or gather(t, *rest)
    )
    monkeypatch.setattr(paddle._C_ops, "cast", lambda t, dtype: dtypes.add(("cast", dtype)) or cast(t, dtype))
    with flags(paddle, FLAGS_low_precision_op_list=1):
        core.clear_low_precision_op_list()
        for scheme in SCHEMES:
            every_kind_of_layer(kit, CONFIGS[scheme])
        used = set(core.get_low_precision_op_list())
    assert "matmul_v2" in used and used <= XPU_OPS, used - XPU_OPS
    assert not dtypes & {("gather", paddle.int16), ("gather", paddle.uint8), ("cast", paddle.int16)}


def test_xpu_is_told_to_multiply_in_float32(kit, monkeypatch):
    paddle, seen, variable = kit.lib, [], "XPU_PADDLE_FC_FLOAT"
    monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(paddle, "matmul", lambda x, *_, **__: seen.append(variable in os.environ) or x.result)
    on_xpu = SimpleNamespace(is_xpu_place=lambda: True)
    for dtype in (paddle.float32, paddle.bfloat16):
        kit.framework.ops.matmul(SimpleNamespace(dtype=dtype, place=on_xpu, result=paddle.ones([1])), None)
    assert seen == [True, False] and variable not in os.environ


def test_pinned_batches_go_to_the_weights_device(kit, rng, monkeypatch):
    """The CPU build has no pinned memory, so one tensor is made to say that it is there."""
    paddle, layer, x = kit.lib, kit.layer(random(rng, (8, 64)), "wint8"), random(rng, (3, 64))
    expected, pinned, place = assert_layer(kit, layer, x), kit.tensor(x), paddle.Tensor.place
    kinds = "cpu", "gpu", "xpu", "custom", "xpu_pinned"
    host = SimpleNamespace(**{f"is_{kind}_place": bool for kind in kinds}, is_cuda_pinned_place=lambda: True)
    monkeypatch.setattr(paddle.Tensor, "place", property(lambda t: host if t is pinned else place.__get__(t)))
    assert kit.framework.device(pinned) == Device("pinned")

    for y in (layer(pinned), layer(x=pinned), kit.ql.linear(pinned, layer._weight)):
        assert same_bytes(kit.array(y), expected)
    codes = (kit.ql.functional.fp8_per_token_quant(tensor)[0] for tensor in (pinned, kit.tensor(x)))
    assert same_bytes(*map(kit.array, codes))

    weight = kit.ql.functional.fp8_per_token_quant(kit.tensor(random(rng, (8, 64))))
    expected = kit.array(kit.ql.functional.fp8_weight_only_gemm(kit.tensor(x), *weight))
    monkeypatch.setattr(paddle.base.framework, "_current_expected_place_", lambda: "elsewhere")
    monkeypatch.setattr(paddle.base.framework, "_dygraph_place_guard", nullcontext)
    assert same_bytes(kit.array(kit.ql.functional.fp8_weight_only_gemm(pinned, *weight)), expected)


def test_every_launch_is_on_its_tensors_device(kit, rng, monkeypatch):
    paddle, framework, inside, outside = kit.lib, kit.framework, [], []
    strided, target = kit.tensor(random(rng, (4, 4))).T, kit.tensor(random(rng, (4, 4)))

    @contextmanager
    def guard(place):
        inside.append(place)
        yield
        inside.pop()

    def watch(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (inside or outside.append(name), real(*a, **k))[1])

    monkeypatch.setattr(paddle.base.framework, "_current_expected_place_", lambda: "another device")
    monkeypatch.setattr(paddle.base.framework, "_dygraph_place_guard", guard)
    for name in ("cast", "astype", "contiguous", "clone", "copy_", "_copy_to", "zero_", "all"):
        watch(paddle.Tensor, name)
    framework.copy(strided), framework.copy(strided, dtype="float16"), framework.reshape(strided, (16,))
    framework.assign(target, strided), framework.all_finite(target), framework.clear(target)
    framework.float_linear(target, target, None), kit.ql.Linear._modes.cast(target, "float16")
    assert not outside


@pytest.mark.parametrize("scheme", ["wint4-g32-zeros", "nvfp4-static"])
def test_whole_layers_launch_nothing_on_the_current_device(kit, monkeypatch, scheme):
    """Paddle counts the ops that it runs. Views launch nothing, and allocations are told their place."""
    base, inside, outside = kit.lib.base, [], set()

    def count():
        outside.update(() if inside else base.core.get_low_precision_op_list())
        base.core.clear_low_precision_op_list()

    @contextmanager
    def guard(place):
        count(), inside.append(place)
        yield
        count(), inside.pop()

    elsewhere = SimpleNamespace(_current_expected_place_=lambda: "another device", _dygraph_place_guard=guard)
    monkeypatch.setattr("paddle_impl.memory.places.framework", elsewhere)
    monkeypatch.setattr(type(kit.framework), "empty", type(kit.framework).empty.unpoisoned)
    with flags(kit.lib, FLAGS_low_precision_op_list=1):
        base.core.clear_low_precision_op_list()
        every_kind_of_layer(kit, CONFIGS[scheme])
        count()
    placed, views = (
        {"empty", "fill_constant", "full_", "uniform_random"},
        {"slice", "view_dtype", "view_shape"},
    )
    assert outside & placed and not outside - placed - views


def test_copies_are_ordered_with_the_streams(kit, monkeypatch):
    from paddle_impl import framework
    from paddle_impl.memory import places

    paddle, calls, tensor = kit.lib, [], kit.tensor(np.ones(3, np.float32))
    for name in ("_copy_to", "copy_"):
        real = getattr(paddle.Tensor, name)
        monkeypatch.setattr(
            paddle.Tensor,
            name,
            lambda t, to, blocking, real=real: (
                calls.append("blocking" if blocking else "queued") or real(t, to, blocking)
            ),
        )
    monkeypatch.setattr(framework, "_native", lambda device: paddle.CPUPlace())
    monkeypatch.setattr(
        places, "_wait_for", lambda p: calls.append("there" if type(p) is paddle.CPUPlace else "here")
    )

    kit.framework.copy(tensor, Device("gpu", 1))
    assert calls == ["here", "there", "blocking", "there"]
    calls.clear()
    kit.framework.assign(tensor, kit.framework.copy(tensor))
    assert set(calls) == {"queued"}
