"""`fuse` hands products the norms and residuals that it can prove, and never changes a result."""

import copy
import gc
import pickle
import warnings
import weakref
from contextlib import nullcontext

import numpy as np
import pytest

from shared_kernels.gpu import driver
from tests.fusion.standins import fused_in, with_fused_kernels
from tests.fusion.test_fuse import assert_near
from tests.kits import random, same_bytes

K, INNER = 256, 384
ATTENTION, MLP = [("norm", 2 * K), ("residual", K)], [("norm", INNER), ("residual", K)]


def rms(norm, x, centre=False):
    wide = x.to(norm.lib.float32)
    wide = wide - wide.mean(-1, keepdim=True) if centre else wide
    return (wide * ((wide * wide).mean(-1, keepdim=True) + norm.eps).rsqrt()).to(x.dtype)


def llama_norm(norm, x):
    return norm.gain * rms(norm, x)


def attend(module, x):
    assert x.shape[-1] == K
    return module.o(module.q(x) * module.k(x).tanh())


def gate(module, x):
    return module.down(module.lib.nn.functional.silu(module.gate(x)) * module.up(x))


def llama(block, x):
    x = x + block.attention(block.first(x))
    return x + block.mlp(block.second(x))


class Forward:
    def forward(self, x):
        return self.function(self, x)


def module_of(kit, function, **members):
    name = f"{kit.name.title()}Module"  # Pickles look for it here.
    kind = globals().setdefault(
        name, type(name, (Forward, kit.Module), {"__module__": __name__, "lib": kit.lib})
    )
    module = kind()
    for key, value in {"function": function, **members}.items():
        setattr(module, key, value)
    return module


def gain_of(kit, rng):
    return kit.framework.parameter(kit.tensor((1 + random(rng, K, scale=0.3)).astype(kit.dtype)))


def block_of(kit, rng, function=llama, norm=llama_norm, scheme="wint4"):
    def linears(**shapes):
        return {
            name: kit.layer(random(rng, shape, kit.dtype, 0.05), scheme) for name, shape in shapes.items()
        }

    block = module_of(
        kit,
        function,
        first=module_of(kit, norm, gain=gain_of(kit, rng), other=1.0, eps=1e-5),
        attention=module_of(kit, attend, **linears(q=(K, K), k=(K, K), o=(K, K))),
        second=module_of(kit, norm, gain=gain_of(kit, rng), other=1.0, eps=1e-5),
        mlp=module_of(kit, gate, **linears(gate=(INNER, K), up=(INNER, K), down=(K, INNER))),
    )
    block.eval()
    return block


def pair_of(kit, block):
    """A fused copy and the block, and what `fuse` said."""
    with warnings.catch_warnings(record=True) as said:
        warnings.filterwarnings("always", "fuse leaves")
        fused = kit.ql.fuse(copy.deepcopy(block))
    return (fused, block), [text for one in said if (text := str(one.message)).startswith("fuse leaves")]


def steps_of(kit, rng, blocks, tokens=2):
    """What kernels take in, once it is sure that both compute the same."""
    x = kit.tensor(random(rng, (1, tokens, K), kit.dtype, 3))
    (y, steps), (expected, _) = (fused_in(kit, block, x) for block in blocks)
    for pair in zip(*(one if isinstance(one, tuple) else [one] for one in (y, expected)), strict=True):
        assert isinstance(pair[0], kit.framework.tensor_type)
        assert_near(kit, *pair, 0.02 if kit.on_gpu else 1e-5)
    return steps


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


def test_quantized_activations_take_only_residuals(fusing_kit, rng):
    blocks, said = pair_of(fusing_kit, block_of(fusing_kit, rng, scheme="w8a8"))
    assert not said and steps_of(fusing_kit, rng, blocks) == [("residual", K)] * 2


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


def test_joined_linears_see_a_change_between_their_calls(fusing_kit, rng):
    def changing(module, x):
        q = module.q(x)
        x[..., :9] = 7.0
        return module.o(q * module.k(x).tanh())

    blocks = taking(fusing_kit, rng, llama)
    for block in blocks:
        block.attention.function = changing
    for tokens in 2, 9:
        steps_of(fusing_kit, rng, blocks, tokens)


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
