"""`fuse` changes how many products a model makes, and nothing else."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.checks import CONFIGS, assert_layer
from tests.kits import random, same_bytes
from tests.layers.parallel.loads import uneven

K = 256
SIZES = {"q": 256, "k": 128, "v": 128, "gate": 384, "up": 384}


def attend(block, x):
    q, k, v = block.q(x), block.k(x), block.v(x)
    return block.lib().concat([q, v, k], -1)


def gate(block, x):
    return block.down(block.lib().nn.functional.silu(block.gate(x)) * block.up(x))


class Forward:
    """The class that a test gives a framework's module, with its forward as an attribute."""

    def forward(self, x):
        return self.function(self, x)

    def lib(self):
        return next(iter(self.children()))._framework.library


def module_class(kit):
    name = f"{kit.name.title()}Block"  # Pickles look for it here.
    return globals().setdefault(name, type(name, (Forward, kit.Module), {"__module__": __name__}))


def block_of(kit, rng, function=attend, scheme="wint4-g128", dtype="float32", **schemes):
    block = module_class(kit)()
    shapes = {name: (n, K) for name, n in SIZES.items() if (name in "qkv") == (function is attend)}
    for name, (n, k) in (shapes if function is attend else shapes | {"down": (K, 384)}).items():
        weight, bias = uneven(rng, (n, k), dtype, rng.uniform(0.01, 0.1)), random(rng, n, dtype)
        setattr(
            block, name, kit.layer(weight, CONFIGS[schemes.get(name, scheme)], None if name == "k" else bias)
        )
    block.function = function
    block.eval()
    return block


def products_of(block, x):
    """The result, and the outputs of each product that was launched."""
    widths, engines = [], {type(layer._weight._engine) for layer in block.children()}
    with pytest.MonkeyPatch.context() as patch:
        for kind in engines:

            def linear(engine, *operands, plain=kind.linear):
                widths.append(engine.matrix.outputs)
                return plain(engine, *operands)

            patch.setattr(kind, "linear", linear)
        return block(x), widths


def assert_near(kit, found, expected, bound=1e-5):
    found, expected = (kit.array(one).astype(float) for one in (found, expected))
    np.testing.assert_allclose(found, expected, rtol=0, atol=bound * abs(expected).max())


@pytest.mark.parametrize("function", [attend, gate], ids=["qkv", "mlp"])
@pytest.mark.parametrize("scheme", ["wint4-g64-zeros", "tensor_wise_fp8", "block_wise_fp8", "nvfp4"])
def test_the_weights_and_results_stay(kit, rng, scheme, function):
    dtype = "bfloat16" if kit.on_gpu else "float32"
    block = block_of(kit, rng, function, scheme, dtype)
    x = kit.tensor(values := random(rng, (2, 3, K), dtype))
    state, expected, size = kit.state(block), block(x), sum(one._weight.nbytes for one in block.children())
    assert kit.ql.fuse(block) is block and same_bytes(kit.state(block), state)
    y, widths = products_of(block, x)
    assert widths in ([[512]] if function is attend else [[384, K], [768, K]])
    assert_near(kit, y, expected, 0.04 if kit.on_gpu or "fp8" in scheme else 1e-5)
    assert sum(one._weight.nbytes for one in block.children()) <= 1.1 * size
    for layer in list(block.children())[:2]:
        assert_layer(kit, layer, values)


@pytest.mark.parametrize("function", [attend, gate], ids=["qkv", "mlp"])
@pytest.mark.parametrize("scheme", ["wint4-g128", "tensor_wise_fp8"])
def test_reloading_and_saving(cpu_kit, rng, tmp_path, scheme, function):
    kit, x = cpu_kit, cpu_kit.tensor(random(rng, (3, K)))
    block, other = kit.ql.fuse(block_of(kit, rng, function, scheme)), block_of(kit, rng, function, scheme)
    widths, first = products_of(block, x)[1], next(iter(block.children()))
    address = first._weight._tensors["weight"].data_ptr()
    kit.ql.save_checkpoint(block, tmp_path / "fused")
    kit.ql.save_checkpoint(copy.deepcopy(block), tmp_path / "plain")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("fused", "plain")}) == 1
    before = block(x)
    kit.load(block, other.state_dict())
    assert same_bytes(kit.state(block), kit.state(other))
    assert_near(kit, block(x), kit.ql.fuse(other)(x))
    kit.ql.load_checkpoint(block, tmp_path / "fused")
    y, after = products_of(block, x)
    assert same_bytes(kit.array(y), kit.array(before)) and after == widths
    assert first._weight._tensors["weight"].data_ptr() == address


@pytest.mark.parametrize("function", [attend, gate], ids=["qkv", "mlp"])
@pytest.mark.parametrize("change", ["copy", "pickle", "scheme", "scales", "replace"])
def test_what_undoes_it(cpu_kit, rng, tmp_path, change, function):
    kit, x = cpu_kit, cpu_kit.tensor(random(rng, (3, K)))
    expected = block_of(kit, rng, function)
    block, first = kit.ql.fuse(copy.deepcopy(expected)), next(iter(dict(expected.named_children())))
    if change in ("copy", "pickle"):
        block = copy.deepcopy(block) if change == "copy" else pickle.loads(pickle.dumps(block))
        assert type(block) is type(expected)
    elif change == "scheme":
        kit.ql.save_checkpoint(expected := block_of(kit, rng, function, **{first: "wfp8"}), tmp_path)
        kit.ql.load_checkpoint(block, tmp_path)
    elif change == "scales":
        state = getattr(block_of(kit, rng, function, dtype="bfloat16"), first).state_dict()
        for one in block, expected:
            getattr(one, first)._load_states(
                {"": {name: state[name] for name in ("weight", "weight_scale")}}, ""
            )
    else:
        for one in block, expected:
            setattr(one, first, getattr(block_of(kit, np.random.default_rng(0), function), first))
    assert_near(kit, block(x), expected(x))
    assert same_bytes(kit.state(block), kit.state(expected))
    assert change == "replace" or products_of(block, x)[1] == products_of(expected, x)[1]
    if change in ("copy", "replace"):
        assert len(products_of(kit.ql.fuse(block), x)[1]) == 1 + (function is gate)


@pytest.mark.parametrize("function", [attend, gate], ids=["qkv", "mlp"])
def test_gradients_casts_and_writes(cpu_kit, rng, function):
    kit, values = cpu_kit, random(rng, (3, K))
    plain = block_of(kit, rng, function)
    blocks, inputs = (kit.ql.fuse(copy.deepcopy(plain)), plain), [kit.trainable(values) for _ in range(2)]
    for block, x in zip(blocks, inputs, strict=True):
        (block(x) ** 2).sum().backward()
        last = list(block.children())[1]
        last.weight = last.weight * -2
    assert_near(kit, *(x.grad for x in inputs))
    assert_near(kit, *(block(kit.tensor(values)) for block in blocks))
    half = kit.tensor(np.float16(values))
    assert_near(kit, *(next(iter(kit.cast(block, "float16").children()))(half) for block in blocks), 1e-3)
    assert len(products_of(blocks[0], half)[1]) == 1 + (function is gate)


def test_a_result_is_never_kept_past_the_call(torch_cpu, rng):
    torch, block = torch_cpu.lib, torch_cpu.ql.fuse(block_of(torch_cpu, rng))
    block.function, plain = lambda block, x: block.q(x), copy.deepcopy(block)
    with torch.inference_mode():
        block(x := torch.randn(3, K))
        assert_near(torch_cpu, block.k(x.add_(1)), plain.k(x))
    block.function = attend
    with ThreadPoolExecutor(4) as pool:
        for y, x in zip(pool.map(block, inputs := list(torch.randn(40, 2, K))), inputs, strict=True):
            assert_near(torch_cpu, y, attend(plain, x))


def test_the_old_memory_and_a_dropped_model_are_freed(torch_cpu, rng):
    block = block_of(torch_cpu, rng)
    old = weakref.ref(block.q._weight._tensors["weight"])
    gc.collect()
    gc.disable()
    try:
        torch_cpu.ql.fuse(block)(torch_cpu.lib.randn(3, K))
        assert old() is None
        joined = weakref.ref(block.q._weight._whole)
        del block
        assert joined() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("change", ["attribute", "private", "class", "parameter"])
def test_an_mlp_that_changes_after_its_trial(cpu_kit, rng, change):
    kit, x = cpu_kit, cpu_kit.tensor(random(rng, (3, K)))
    block = block_of(kit, rng, gate)
    if change == "parameter":
        block.gain = kit.framework.parameter(kit.tensor(np.ones(1, np.float32)))
        block.function = lambda b, x: b.down(b.lib().nn.functional.silu(b.gate(x)) * b.up(x) * b.gain)
    elif change == "private":
        block.function, block._gain = lambda b, x: gate(b, x) if b._gain == 1 else gate(b, x) * b._gain, 1
    blocks = kit.ql.fuse(copy.deepcopy(block)), block
    for one in blocks:
        if change == "private":
            one._gain = 2
        elif change == "attribute":
            one.function = lambda b, x: b.down(b.gate(x) * b.up(x))
        elif change == "class":  # as PaddleFormers' adapters are put on
            forward = lambda layer, x: 2 * kit.ql.Linear.forward(layer, x)  # noqa: E731
            one.up.__class__ = type("Doubled", (kit.ql.Linear,), {"forward": forward})
        else:
            kit.framework.assign(one.gain, one.gain * 2)
    assert_near(kit, *(one(x) for one in blocks))


@pytest.mark.parametrize("change", ["class", "attribute"])
def test_an_activation_that_is_changed_afterwards(cpu_kit, rng, change):
    kit, x, functions = cpu_kit, cpu_kit.tensor(random(rng, (3, K))), cpu_kit.nn.functional
    kind = type("Activation", (kit.Module,), {"forward": lambda act, x: getattr(functions, act.name)(x)})
    block = block_of(kit, rng, gate)
    block.act, block.function = kind(), lambda b, x: b.down(b.act(b.gate(x)) * b.up(x))
    block.act.name = "silu"
    block.eval()
    blocks = kit.ql.fuse(copy.deepcopy(block)), block
    if change == "class":
        kind.forward = lambda _, x: functions.relu(x)
    else:
        blocks[0].act.name = block.act.name = "relu"
    assert_near(kit, *(one(x) for one in blocks))


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("is_fused", [False, True])
def test_every_kind_of_hook_reaches_an_mlps_linears(torch_cpu, rng, is_fused, kind, is_global):
    kit, x, seen = torch_cpu, torch_cpu.trainable(random(rng, (3, K))), []
    if is_fused:
        layer = (mlp := kit.ql.fuse(block_of(kit, rng, gate))).up
    else:
        mlp = kit.ql.GatedMLP.from_float(*(kit.float_linear(random(rng, (K, K))) for _ in range(3)), "wint4")
        layer = mlp.gate_up_proj
    owner, prefix = (kit.nn.modules.module, "register_module") if is_global else (layer, "register")
    with getattr(owner, f"{prefix}_{kind}_hook")(lambda module, *_: seen.append(module)):
        mlp(x).sum().backward()
    assert seen.count(layer) == 1


NOT_PLAIN_MLPS = {
    "relu": lambda b, x, f: b.down(f.relu(b.gate(x)) * b.up(x)),
    "clamp": lambda b, x, f: b.down(f.silu(b.gate(x)) * b.up(x).clip(-500, 500)),
    "scaled": lambda b, x, f: b.down(f.silu(b.gate(x)) * b.up(x)) * 1.001,
    "residual": lambda b, x, f: b.down(f.silu(b.gate(x)) * b.up(x)).add_(x),
    "scaled-input": lambda b, x, f: b.down(f.silu(b.gate(x := x * 2)) * b.up(x)),
}
MLPS = {
    "gelu": lambda b, x, f: b.down(b.up(x) * f.gelu(b.gate(x))),
    "swapped": lambda b, x, f: b.down(b.gate(x) * f.silu(b.up(x))),
}


@pytest.mark.parametrize("name", NOT_PLAIN_MLPS | MLPS)
def test_only_a_plain_mlp_gets_an_epilogue(torch_cpu, paddle_cpu, rng, name):
    for kit in torch_cpu, paddle_cpu:
        block, x = block_of(kit, rng, gate), kit.tensor(random(rng, (3, K)))
        block.function = lambda block, x: (NOT_PLAIN_MLPS | MLPS)[name](block, x, block.lib().nn.functional)
        expected = block(x)
        y, widths = products_of(kit.ql.fuse(block), x)
        assert widths == [384 if name in MLPS else 768, K]
        assert_near(kit, y, expected)


@pytest.mark.parametrize(
    ("schemes", "function", "message", "widths"),
    [
        ({"q": "wfp8"}, attend, "q: no other linear", [256, 256]),
        ({"v": "static"}, attend, "v: it has a static input scale", [384, 128]),
        ({}, lambda b, x: b.q(x).view(-1)[:3] + b.k(x).view(-1)[:3], "the model: .* slices", [256, 128]),
        ({}, lambda b, x: b.k(x.view(3, K)) + b.v(x), "the model: no trial reached it", [128, 128]),
    ],
    ids=["scheme", "static", "strides", "unreached"],
)
def test_what_is_left_is_named(torch_cpu, rng, schemes, function, message, widths):
    block, x = block_of(torch_cpu, rng, **schemes), torch_cpu.lib.randn(3, K)
    block.function = function
    expected = block(x)
    with pytest.warns(UserWarning, match=f"fuse leaves {message}"):
        torch_cpu.ql.fuse(block)
    y, found = products_of(block, x)
    assert found == widths
    assert_near(torch_cpu, y, expected)


def test_an_input_that_changes_between_linears(torch_cpu, rng):
    block, x = block_of(torch_cpu, rng), torch_cpu.lib.randn(3, K)
    block.function = lambda b, x: b.k(x := x.clone()) + b.v(x.add_(1))
    assert products_of(torch_cpu.ql.fuse(block), x)[1] == [128, 128]


def test_a_shared_weight_is_left(torch_cpu, rng):
    block = block_of(torch_cpu, rng)
    block.other = torch_cpu.ql.Linear(block.q._weight)
    with pytest.warns(UserWarning, match="fuse leaves q: its weight is another layer's too"):
        assert products_of(torch_cpu.ql.fuse(block), torch_cpu.lib.randn(3, K))[1] == [256, 256]


def test_an_example(torch_cpu, rng):
    block, x = block_of(torch_cpu, rng), torch_cpu.lib.randn(7, K)
    block.function = lambda b, x: b.k(x := x.view(7, K)) + b.v(x)
    with pytest.raises(RuntimeError, match="invalid for input"):
        torch_cpu.ql.fuse(block, x[:3])
    assert products_of(block, x)[1] == [128, 128]
    assert products_of(torch_cpu.ql.fuse(torch_cpu.ql.fuse(block, x), x), x)[1] == [256]


@pytest.mark.parametrize("function", [attend, gate], ids=["qkv", "mlp"])
@pytest.mark.parametrize("full_graph", [False, True])
def test_to_static(paddle_cpu, rng, function, full_graph):
    block, x = block_of(paddle_cpu, rng, function), paddle_cpu.tensor(random(rng, (3, K)))
    expected = block(x)
    static = paddle_cpu.lib.jit.to_static(paddle_cpu.ql.fuse(block), full_graph=full_graph)
    assert_near(paddle_cpu, static(x), expected)


@pytest.mark.gpu
def test_a_move_undoes_it(cuda_kit, rng):
    block, x = block_of(cuda_kit, rng, gate), cuda_kit.tensor(random(rng, (3, K)))
    expected = block(x)
    y, widths = products_of(cuda_kit.ql.fuse(block).cpu(), x.cpu())
    assert widths == [384, 384, K]
    assert_near(cuda_kit, y, expected)


def test_a_compiled_block_may_set_its_attributes(torch_cpu, rng):
    def keeping(block, x):
        block.kept = block.k(x) + block.v(x)
        return block.kept

    block, x = block_of(torch_cpu, rng), torch_cpu.lib.randn(3, K)
    block.function = keeping
    expected = block(x)
    assert_near(
        torch_cpu,
        torch_cpu.lib.compile(torch_cpu.ql.fuse(block), fullgraph=True, backend="eager")(x),
        expected,
    )
