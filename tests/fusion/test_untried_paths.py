"""On a path that its trial never took, a fused block gives the same result or refuses."""

import copy
import re
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

from qlayers._engines.kernel.engine import KernelEngine
from tests.fusion.decoder_blocks import (
    ATTENTION,
    MLP,
    K,
    block_of,
    llama,
    module_of,
    pair_of,
    steps_of,
)
from tests.fusion.test_fuse import assert_near
from tests.kits import random


def changing_the_norm_s_input(block, x):
    normed = block.first(x := x.clone())
    x[..., :9] = 7.0
    return block.attention(normed)


def changing_it_before_another_use(block, x):
    normed = block.first(x := x.clone())
    x[..., :9] = 7.0
    return 2 * normed


def changing_the_product_s_input(block, x):
    y = block.attention.o(inner := x.clone())
    inner[0].add_(x[0])
    return x + y


def reloading_the_gain(block, x):
    gain, assign = block.first.gain, block.attention.o._framework.assign
    own, normed = gain.clone(), block.first(x)
    assign(gain, block.second.gain)
    y = block.attention(normed)
    assign(gain, own)
    return y


def replacing_the_gain(block, x):
    own, normed = block.first.gain, block.first(x)
    block.first.gain = block.second.gain
    y, block.first.gain = 2 * normed, own
    return y


def changing_the_input_after_the_use(block, x):
    normed = block.first(x := x.clone())
    return x.add_(1 * block.attention(normed))


IN_PLACE = [
    changing_the_norm_s_input,
    changing_it_before_another_use,
    changing_the_product_s_input,
    reloading_the_gain,
]
HARMLESS = [replacing_the_gain, changing_the_input_after_the_use]


def taking(kit, rng, function):
    """A fused block and a plain one, which now go another way than the trial did."""
    blocks, _ = pair_of(kit, block_of(kit, rng))
    for block in blocks:
        block.function = function
    return blocks


@pytest.mark.parametrize("function", IN_PLACE + HARMLESS)
def test_a_change_in_place_is_refused_or_harmless(fusing_kit, rng, function):
    is_copied = fusing_kit.name == "paddle" and function is reloading_the_gain
    refused = pytest.raises(RuntimeError, match="changed in place before the result was used")
    with nullcontext() if function in HARMLESS or is_copied else refused:
        steps_of(fusing_kit, rng, taking(fusing_kit, rng, function))


@pytest.mark.parametrize("function", IN_PLACE[:3])
@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_change_in_place_that_no_counter_shows(fusing_torch_kit, rng, backend, function):
    torch, (fused, plain) = fusing_torch_kit.lib, taking(fusing_torch_kit, rng, function)
    torch._dynamo.reset()
    fused = torch.compile(fused, fullgraph=True, backend=backend) if backend else fused
    with torch.inference_mode(backend is None):
        steps_of(fusing_torch_kit, rng, (fused, plain))


def test_inference_mode_copies_only_what_others_have_made(fusing_torch_kit, rng, monkeypatch):
    kit, torch, copied = fusing_torch_kit, fusing_torch_kit.lib, []
    blocks, clone = taking(kit, rng, llama), torch.Tensor.clone
    with torch.inference_mode():
        x = blocks[0](kit.tensor(random(rng, (2, K), kit.dtype)))
        assert steps_of(kit, rng, blocks) == ATTENTION + MLP
        monkeypatch.setattr(torch.Tensor, "clone", lambda tensor: copied.append(tensor) or clone(tensor))
        blocks[0](x)
    assert len(copied) == 1  # the attention's result


@pytest.mark.full
def test_inductor_drops_the_copies(fusing_torch_kit, rng):
    from torch._inductor.utils import run_and_get_code

    kit, (fused, _) = fusing_torch_kit, taking(fusing_torch_kit, rng, llama)
    kit.lib._dynamo.reset()
    with kit.lib.no_grad():
        x = kit.tensor(random(rng, (1, 1, K), kit.dtype))
        _, (code,) = run_and_get_code(kit.lib.compile(fused, fullgraph=True), x)
    assert (
        "normed_linear" in code and code.count("async_compile.cpp") + code.count("async_compile.triton") == 1
    )


@pytest.mark.parametrize("strict", [False, True])
def test_a_graph_keeps_nothing_of_the_watch_on_a_shared_input(fusing_torch_kit, rng, strict):
    pytest.importorskip("torch", minversion="2.10")
    kit, (fused, _) = fusing_torch_kit, taking(fusing_torch_kit, rng, llama)
    x = kit.tensor(random(rng, (9, K), kit.dtype))
    with kit.lib.no_grad():
        program = kit.lib.export.export(fused.attention, (x,), strict=strict).run_decompositions()
    assert re.findall(r"ops\.qlayers\.(\w+)", program.graph_module.code) == ["linear"] * 2


def test_a_result_made_without_gradients_passes_none(fusing_torch_kit, rng):
    def frozen_norm(block, x):
        with block.lib.no_grad():
            normed, y = block.first(x), block.attention.o(x)
        return x + y + block.attention(normed)

    kit, values, grads = fusing_torch_kit, random(rng, (2, K), fusing_torch_kit.dtype), []
    for block in taking(kit, rng, frozen_norm):
        block(x := kit.trainable(values)).sum().backward()
        grads.append(x.grad)
    assert kit.lib.equal(*grads)


@pytest.mark.parametrize("kind", ["mot", "moe", "residual", "parallel", "mlp"])
def test_our_other_layers_take_what_waits(fusing_kit, rng, kind):
    kit, order = fusing_kit, fusing_kit.tensor(np.arange(2))
    floats = [kit.float_linear(random(rng, (K, K), kit.dtype, 0.05)) for _ in range(2)]
    mot, row = (
        kit.ql.MoTLinear.from_float(*floats, "wint4"),
        kit.ql.RowParallelLinear.from_float(floats[0], "wint4"),
    )
    w13 = (4, K, 2 * K) if kit.framework.transposed else (4, 2 * K, K)
    experts = (kit.tensor(random(rng, shape, kit.dtype, 0.05)) for shape in (w13, (4, K, K)))
    moe = kit.ql.FusedMoE.from_float(*experts, 2, "wint4")
    mlp = kit.ql.GatedMLP.from_float(*floats, floats[0], "wint4")
    function = {
        "mot": lambda b, x: mot(b.first(x), order[:1], order[1:], residual=b.attention.o(x)),
        "moe": lambda b, x: moe(b.first(x), x[..., :4]),
        "residual": lambda b, x: b.attention.o(h := b.first(x), residual=h),
        "parallel": lambda b, x: row(h := b.first(x), residual=h),
        "mlp": lambda b, x: mlp(h := b.first(x), residual=h),
    }[kind]
    steps_of(kit, rng, taking(kit, rng, function))


@pytest.mark.parametrize("path", ["attention", "attention.q", None])
def test_a_part_that_is_compiled_alone(fusing_torch_kit, rng, path):
    kit, options = fusing_torch_kit, {"fullgraph": True, "backend": "aot_eager"}
    kit.lib._dynamo.reset()
    add = kit.lib.compile(lambda x, y: x + y, **options)
    block = block_of(kit, rng, llama if path else lambda b, x: add(x, b.attention(b.first(x))))
    blocks, _ = pair_of(kit, block)
    if path:
        blocks[0].get_submodule(path).compile(**options)
    assert steps_of(kit, rng, blocks) == ([] if path else ATTENTION[:1])


@pytest.mark.parametrize("path", ["first", "mlp"])
def test_a_class_that_is_patched_later(fusing_kit, rng, monkeypatch, path):
    block = block_of(fusing_kit, rng)
    child = getattr(block, path)
    kind = child.__class__ = type("Own", (type(child),), {})
    blocks, _ = pair_of(fusing_kit, block)
    monkeypatch.setattr(kind, "forward", lambda module, x: module.function(module, x) + 1)
    steps_of(fusing_kit, rng, blocks)


def test_fusing_again_under_another_library_s_subclass(fusing_torch_kit, rng):
    kit = fusing_torch_kit
    blocks, _ = pair_of(kit, block_of(kit, rng))
    for block in blocks:
        kit.nn.utils.parametrize.register_parametrization(block.first, "gain", kit.nn.Tanh())
        block.__class__ = type("Wrapped", (type(block),), {})
    kind = type(blocks[0])
    with pytest.warns(UserWarning, match="fuse leaves"):
        kit.ql.fuse(blocks[0])
    assert isinstance(blocks[0], kind)
    steps_of(kit, rng, blocks)


def setting_items(module, x):
    x[..., :9] = 7.0


def reloading(module, x):
    module.k.load(module.o.state_dict())


def replacing_a_bias(module, x):
    module.k.bias = module.k._framework.parameter(x[0, 0].clone())


BETWEEN = {
    "items": setting_items,
    "method": lambda module, x: x.add_(x),
    "view": lambda module, x: x[0].add_(x[0]),
    "weight": reloading,
    "bias": replacing_a_bias,
}
IN_TORCH = {
    "out": lambda module, x: module.lib.mul(x, 2, out=x),
    "keyword": lambda module, x: module.lib.nn.functional.relu(x, inplace=True),
}


def changing_between_joined_linears(kit, rng, change):
    def changing(module, x):
        q = module.q(x)
        change(module, x)
        return module.o(q * module.k(x).tanh())

    blocks = taking(kit, rng, llama)
    for block in blocks:
        block.attention.function = changing
        vars(block.attention.k)["load"] = partial(kit.load, block.attention.k)
    return blocks


@pytest.mark.parametrize("tokens", [2, 9])
@pytest.mark.parametrize("name", BETWEEN)
def test_joined_linears_see_a_change_between_their_calls(fusing_kit, rng, name, tokens):
    steps_of(fusing_kit, rng, changing_between_joined_linears(fusing_kit, rng, BETWEEN[name]), tokens)


@pytest.mark.parametrize("name", ["items", "method", "view", *IN_TORCH])
@pytest.mark.parametrize("mode", ["inference", "compile", "both", "break", "helper"])
def test_joined_linears_see_it_with_no_counter(fusing_torch_kit, rng, mode, name):
    kit, torch, change = fusing_torch_kit, fusing_torch_kit.lib, (BETWEEN | IN_TORCH)[name]
    torch._dynamo.reset()
    if mode in ("break", "helper"):
        change = (
            torch.compile(change, backend="aot_eager") if mode == "helper" else torch.compiler.disable(change)
        )
    fused, plain = changing_between_joined_linears(kit, rng, change)
    if mode not in ("inference", "helper"):
        fused = torch.compile(fused, fullgraph=mode != "break", backend="aot_eager")
    with torch.inference_mode(mode not in ("compile", "break")):
        steps_of(kit, rng, (fused, plain), 9)


@pytest.mark.parametrize("mode", ["inference", "compile", "helper"])
def test_joined_linears_share_an_input_that_is_only_read(fusing_torch_kit, rng, monkeypatch, mode):
    # Older releases compute the product again.
    pytest.importorskip("torch", minversion={"compile": "2.10", "helper": "2.13"}.get(mode))
    kit, torch, widths, linear = fusing_torch_kit, fusing_torch_kit.lib, [], KernelEngine.linear
    torch._dynamo.reset()
    compiled = partial(torch.compile, fullgraph=mode == "compile", backend="aot_eager")

    def reading(module, x):
        return x * x.shape[-1]

    fused, _ = changing_between_joined_linears(kit, rng, compiled(reading) if mode == "helper" else reading)
    monkeypatch.setattr(
        KernelEngine, "linear", lambda own, *rest: widths.append(own.matrix.outputs) or linear(own, *rest)
    )
    with torch.inference_mode():
        x = kit.tensor(random(rng, (9, K), kit.dtype))
        (compiled(fused.attention) if mode == "compile" else fused.attention)(x)
    assert widths == [2 * K, K] and type(x) is torch.Tensor and not vars(x)


def test_joined_linears_see_a_change_to_codes_and_scales(cpu_kit, rng):
    def doubling(block, x):
        q = block.q(given := cpu_kit.ql.functional.fp8_per_token_quant(x))
        given[1].add_(given[1])
        return q + block.k(given)

    layers = {name: cpu_kit.layer(random(rng, (K, K)), "wfp8afp8") for name in "qk"}
    blocks, said = pair_of(cpu_kit, module_of(cpu_kit, lambda b, x: b.q(x) + b.k(x), **layers))
    x = cpu_kit.tensor(random(rng, (3, K)))
    for block in blocks:
        block.function = doubling
    assert not said
    assert_near(cpu_kit, *(block(x) for block in blocks))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_reload_before_the_use_is_refused(fusing_kit, rng, is_compiled):
    kit, states = fusing_kit, []

    def load(layer):
        for state in states:
            kit.load(layer, state)

    def reloading(block, x):
        y = block.attention.o(x)
        load(block.attention.o)
        return x + y

    fused, plain = taking(kit, rng, reloading)
    if is_compiled and kit.name == "torch":
        kit.lib._dynamo.reset()
        load, fused = kit.lib.compiler.disable(load), kit.lib.compile(fused, backend="aot_eager")
    assert steps_of(kit, rng, (fused, plain)) == [("residual", K)]
    states.append(plain.attention.q.state_dict())
    with pytest.raises(RuntimeError, match="changed in place before the result was used"):
        steps_of(kit, rng, (fused, plain))


def asking_for_a_tensor(block, x):
    y = block.attention(block.first(x))
    return x + y if isinstance(y, block.lib.Tensor) else x


def asking_the_framework(block, x):
    normed = block.first(x)
    return x + block.attention(normed if block.lib.is_tensor(normed) else x)


@pytest.mark.parametrize("function", [asking_for_a_tensor, asking_the_framework])
def test_a_question_about_the_type_is_refused(fusing_kit, rng, function):
    with pytest.raises(RuntimeError, match=r"\.py line \d+ asked for the type"):
        steps_of(fusing_kit, rng, taking(fusing_kit, rng, function))
    steps_of(fusing_kit, rng, pair_of(fusing_kit, block_of(fusing_kit, rng, function))[0])


def test_a_question_that_the_trial_heard_is_not(fusing_kit, rng):
    def unpacking(block, x):
        y = block.attention(block.first(x))
        return x + (y[0] if isinstance(y, tuple) else y)

    blocks, _ = pair_of(fusing_kit, block_of(fusing_kit, rng, unpacking))
    for _ in range(20):  # Python rewrites code that is hot.
        assert steps_of(fusing_kit, rng, blocks) == ATTENTION


def setting_its_data(block, x):
    normed = block.first(x)
    normed.data = x
    return block.attention(normed)


@pytest.mark.parametrize(
    "function",
    [setting_its_data, lambda b, x: +b.first(x) // 1e3 + x, lambda b, x: copy.deepcopy(b.first(x))],
    ids=["data", "operators", "copy"],
)
def test_rarer_uses_of_what_waits(fusing_torch_kit, rng, function):
    steps_of(fusing_torch_kit, rng, taking(fusing_torch_kit, rng, function))
