"""`fuse` hands products the norms and residuals that it can prove, and never changes a result."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

from shared_kernels.gpu import driver
from tests.fusion.decoder_blocks import (
    ATTENTION,
    INNER,
    MLP,
    K,
    attend,
    block_of,
    gain_of,
    pair_of,
    rms,
    steps_of,
)
from tests.fusion.standins import with_fused_kernels
from tests.fusion.test_fuse import assert_near
from tests.kits import random, same_bytes


def test_a_block_is_four_products(fusing_kit, rng):
    kit = fusing_kit
    blocks, said = pair_of(kit, block_of(kit, rng))
    assert not said and same_bytes(*map(kit.state, blocks))
    assert steps_of(kit, rng, blocks) == steps_of(kit, rng, blocks) == ATTENTION + MLP
    assert steps_of(kit, rng, blocks, 9) == [("residual", K)] * 2
    assert steps_of(kit, rng, blocks, 130) == []
    assert steps_of(kit, rng, (kit.ql.fuse(blocks[0]), blocks[1])) == ATTENTION + MLP
    for name in "first", "attention":  # Outside the block's call, nothing waits.
        assert steps_of(kit, rng, [getattr(block, name) for block in blocks]) == []
    for other in copy.deepcopy(blocks[0]), pickle.loads(pickle.dumps(blocks[0])):
        assert type(other.first) is type(blocks[1].first) and steps_of(kit, rng, (other, blocks[1])) == []


def test_a_block_of_our_own_layers(fusing_kit, rng):
    kit, shapes = fusing_kit, [(INNER, K), (INNER, K), (K, INNER)]
    block = block_of(kit, rng)
    floats = (kit.float_linear(random(rng, shape, kit.dtype, 0.05)) for shape in shapes)
    block.mlp = kit.ql.GatedMLP.from_float(*floats, "wint4")
    block.eval()
    assert steps_of(kit, rng, pair_of(kit, block)[0]) == ATTENTION + MLP
    block.function = lambda b, x: b.mlp(b.second(x), residual=x)
    assert steps_of(kit, rng, pair_of(kit, block)[0]) == MLP


def test_quantized_activations_take_norms_only_where_the_product_quantizes(fusing_kit, rng):
    kit, residuals = fusing_kit, [("residual", K)] * 2
    blocks, said = pair_of(kit, block_of(kit, rng, scheme="w8a8"))
    assert not said and steps_of(kit, rng, blocks, 3) == residuals
    assert steps_of(kit, rng, blocks, 2) == (ATTENTION + MLP if kit.on_gpu else residuals)


OTHER_NORMS = {
    "gemma": lambda norm, x: (1 + norm.gain) * rms(norm, x),
    "centred": lambda norm, x: norm.gain * rms(norm, x, centre=True),
    "clamped": lambda norm, x: norm.gain * rms(norm, x).clip(-8, 8),
    "scaled": lambda norm, x: norm.gain * rms(norm, x) * 1.001,
    "fixed-eps": lambda norm, x: norm.gain * (x * ((x * x).mean(-1, keepdim=True) + 1e-5).rsqrt()),
}


@pytest.mark.parametrize("name", OTHER_NORMS)
def test_other_norms_are_left(fusing_kit, rng, name):
    blocks, said = pair_of(fusing_kit, block_of(fusing_kit, rng, norm=OTHER_NORMS[name]))
    assert len(said) == 1 and said[0].startswith("fuse leaves first, second: it is no RMS norm")
    assert steps_of(fusing_kit, rng, blocks) == [("residual", K)] * 2


def keeping(block, x):
    vars(block)["kept"] = block.first(x)
    return x + block.attention(block.kept)


def overwriting(block, x):
    normed = block.first(x := x.clone())
    return x.add_(x) + block.attention(normed)


NORM_LEFT, SUM_LEFT = "first: its result is not just the input", "attention.o: its result is not just added"
OTHER_BLOCKS = {
    "parallel": (lambda b, x: x + b.attention(h := b.first(x)) + b.mlp(h), ATTENTION + MLP, None),
    "turned": (lambda b, x: b.attention(b.first(x)) + x, ATTENTION, None),
    "multiplier": (lambda b, x: x + b.attention(b.first(x)) * 0.5, ATTENTION[:1], SUM_LEFT),
    "broadcast": (lambda b, x: x[..., :1] + b.attention(b.first(x)), ATTENTION[:1], SUM_LEFT),
    "post-norm": (lambda b, x: x + b.first(b.attention(x)), [], SUM_LEFT),
    "normed-residual": (lambda b, x: (h := b.first(x)) + b.attention(h), ATTENTION[1:], NORM_LEFT),
    "returned": (lambda b, x: (x + b.attention(h := b.first(x)), h), ATTENTION[1:], NORM_LEFT),
    "kept": (keeping, ATTENTION[1:], NORM_LEFT),
    "overwritten": (overwriting, ATTENTION[1:], NORM_LEFT),
}


@pytest.mark.parametrize("name", OTHER_BLOCKS)
def test_other_blocks(fusing_kit, rng, name):
    function, steps, reason = OTHER_BLOCKS[name]
    block = block_of(fusing_kit, rng, function)
    del block.second
    if name != "parallel":
        del block.mlp
    blocks, said = pair_of(fusing_kit, block)
    assert any(reason in text for text in said) if reason else not said
    assert sorted(steps_of(fusing_kit, rng, blocks)) == sorted(steps)


@pytest.mark.parametrize("name", ["multiplier", "broadcast", "post-norm", "normed-residual", "returned"])
def test_a_path_that_no_trial_took(fusing_torch_kit, rng, name):
    blocks, _ = pair_of(fusing_torch_kit, block_of(fusing_torch_kit, rng))
    for block in blocks:
        block.function = OTHER_BLOCKS[name][0]
    steps_of(fusing_torch_kit, rng, blocks)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_dropout_is_passed_only_while_it_is_off(fusing_torch_kit, rng, is_compiled):
    kit, options = fusing_torch_kit, {"fullgraph": True, "backend": "aot_eager"}
    kit.lib._dynamo.reset()
    block = block_of(kit, rng, lambda b, x: x + b.dropout(b.attention(b.first(x))))
    block.dropout = kit.nn.Dropout(1.0).eval()
    (fused, plain), _ = pair_of(kit, block)
    blocks = kit.lib.compile(fused, **options) if is_compiled else fused, plain
    assert steps_of(kit, rng, blocks) == ATTENTION
    fused.function = plain.function = lambda b, x: x + b.lib.nn.functional.dropout(b.attention(x), 1.0)
    assert steps_of(kit, rng, blocks) == []


CHANGES = {
    "gain": (lambda kit, b: kit.framework.assign(b.first.gain, b.second.gain), ATTENTION + MLP),
    "parameter": (
        lambda kit, b: setattr(b.first, "gain", gain_of(kit, np.random.default_rng(0))),
        ATTENTION + MLP,
    ),
    "eps": (lambda kit, b: setattr(b.first, "eps", 20.0), ATTENTION + MLP),
    "attribute": (lambda kit, b: setattr(b.first, "function", OTHER_NORMS["gemma"]), ATTENTION[1:] + MLP),
    "training": (lambda kit, b: b.train(), []),
    "replaced": (lambda kit, b: setattr(b, "first", copy.deepcopy(b.second)), []),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_after_the_trial(fusing_kit, rng, name):
    (change, steps), (blocks, _) = CHANGES[name], pair_of(fusing_kit, block_of(fusing_kit, rng))
    for block in blocks:
        change(fusing_kit, block)
    assert steps_of(fusing_kit, rng, blocks) == steps


@pytest.mark.parametrize("path", ["attention", "attention.q", "attention.o", "mlp.down", "second", None])
def test_a_hook_sees_tensors(fusing_torch_kit, rng, path):
    kit, seen = fusing_torch_kit, []
    blocks, _ = pair_of(kit, block_of(kit, rng))
    everywhere = kit.nn.modules.module.register_module_forward_hook
    register = blocks[0].get_submodule(path).register_forward_hook if path else everywhere
    with register(lambda _, x, y: seen.extend([*x, y])):
        assert steps_of(kit, rng, blocks) == [] and set(map(type, seen)) == {kit.lib.Tensor}
    assert steps_of(kit, rng, blocks) == ATTENTION + MLP


def test_gradients_reach_the_gain(fusing_kit, rng):
    kit, x = fusing_kit, fusing_kit.tensor(random(rng, (2, K), fusing_kit.dtype))
    blocks, _ = pair_of(kit, block_of(kit, rng))
    for block in blocks:
        setattr(
            block.first.gain, *(("requires_grad", True) if kit.name == "torch" else ("stop_gradient", False))
        )
        block(x).sum().backward()
    assert_near(kit, *(block.first.gain.grad for block in blocks), 0.05 if kit.on_gpu else 1e-5)


@pytest.mark.parametrize("full_graph", [False, True])
def test_a_graph(fusing_kit, rng, full_graph):
    kit = fusing_kit
    (fused, plain), _ = pair_of(kit, block_of(kit, rng))
    if kit.name == "paddle":
        steps_of(kit, rng, (kit.lib.jit.to_static(fused, full_graph=full_graph), plain))
        return
    kit.lib._dynamo.reset()
    for block in (fused, plain) * (not full_graph):
        block.attention.function = lambda module, x: kit.lib._dynamo.graph_break() or attend(module, x)
    graph = kit.lib.compile(fused, fullgraph=full_graph, backend="aot_eager")
    for eps in 1e-5, 20.0, 5.0:
        fused.first.eps = plain.first.eps = eps
        assert steps_of(kit, rng, (graph, plain)) == ATTENTION + MLP
    steps_of(kit, rng, (graph, plain), 9)


@pytest.mark.gpu
def test_warmup_loads_the_fused_kernels(cuda_kit, rng, monkeypatch):
    kit = with_fused_kernels(cuda_kit, monkeypatch)
    block = kit.ql.warmup(kit.ql.fuse(block_of(kit, rng, scheme="wfp8")), max_tokens=16)
    monkeypatch.setattr(driver.Device, "load", lambda *_: pytest.fail("a kernel was loaded"))
    for tokens in 1, 3, 16:
        steps = steps_of(kit, rng, (block, block), tokens)
        assert tokens > 4 or {step for step, _ in steps} == {"norm", "residual"}


def test_a_dropped_block_is_freed(fusing_torch_kit, rng):
    block = fusing_torch_kit.ql.fuse(block_of(fusing_torch_kit, rng))
    gc.collect()
    gc.disable()
    try:
        assert steps_of(fusing_torch_kit, rng, (block, block))
        weight = weakref.ref(block.attention.o._weight)
        del block
        assert weight() is None
    finally:
        gc.enable()
