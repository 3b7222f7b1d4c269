"""Gated MLPs, and residuals."""

import copy
import pickle

import numpy as np
import pytest

from shared_kernels.epilogue import Gate
from tests.checks import CONFIGS, assert_layer, seen_input
from tests.kits import random, same_bytes
from tests.layers.mot import pairs
from tests.layers.parallel.loads import load, uneven
from tests.ops import reference
from tests.ops.experts import numerics

HIDDEN, INNER = 256, 384
GATES = Gate(), Gate("gelu"), Gate("gelu_tanh"), Gate("swigluoai", 1.5)


def linears(kit, rng, dtype="float32", inner=INNER, biases=(True, True, True)):
    shapes = (inner, HIDDEN), (inner, HIDDEN), (HIDDEN, inner)
    return [
        kit.float_linear(uneven(rng, shape, dtype, size / 16), random(rng, shape[0], dtype) if bias else None)
        for shape, size, bias in zip(shapes, (1, 0.3, 1), biases, strict=True)
    ]


def hidden_of(kit, mlp, x):
    """What reaches `down_proj`, and the result."""
    seen, forward = [], mlp.down_proj.forward
    vars(mlp.down_proj)["forward"] = lambda hidden: seen.append(hidden) or forward(hidden)
    y = mlp(kit.tensor(x))
    del vars(mlp.down_proj)["forward"]
    return kit.array(seen[0]), kit.array(y)


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5 * abs(expected).max())


def assert_gated(kit, first, gate, x, hidden):
    """An epilogue is checked against float64 sums. The framework's ops are checked on the rounded halves."""
    halves = assert_layer(kit, first, x).astype(float)
    if (engine := first._weight._engine).gating(gate):
        expert = reference.Expert(
            kit.weight_array(first.dequantized_weight()).astype(float), kit.array(first.bias)
        )
        rows = np.unique([*range(0, len(x), 37), len(x) - 1])
        seen = seen_input({}, first.quant_config, x).astype(float)[rows]
        expected = reference.products(seen, 0 * rows, [expert], numerics(engine, x.dtype.name), gate)
        reference.assert_within(hidden[rows], *expected)
    else:
        gates, ups = np.split(halves, 2, -1)
        bounds = reference.rounding(8 * abs(gates) * (abs(ups) + 1), x.dtype.name)
        reference.assert_within(hidden, reference.gated(gate, gates, ups), bounds)


@pytest.mark.parametrize(
    ("name", "dtype", "inner", "gate"),
    [
        ("wint4-g128", "bfloat16", 384, GATES[0]),
        ("block_wise_fp8", "bfloat16", 384, GATES[3]),
        ("wfp8afp8", "float16", 99, GATES[1]),
        ("w4a8", "bfloat16", 200, GATES[2]),
        ("nvfp4", "float32", 99, GATES[3]),
    ],
    ids=["wint4", "block", "wfp8afp8", "w4a8", "nvfp4"],
)
def test_the_gate(kit, rng, name, dtype, inner, gate):
    floats, config = linears(kit, rng, dtype, inner), CONFIGS[name]
    limit = None if gate.limit == np.inf else gate.limit
    mlp = kit.ql.GatedMLP.from_float(*floats, config, activation=gate.function, swiglu_limit=limit)
    alone = [kit.weight_array(kit.ql.Linear.from_float(one, config).dequantized_weight()) for one in floats]
    assert same_bytes(kit.weight_array(mlp.gate_up_proj.dequantized_weight()), np.concatenate(alone[:2]))
    has_epilogue = mlp.gate_up_proj._weight._engine.gating(gate) is not None
    assert has_epilogue == (
        kit.method == "cpu" or (mlp.down_proj.method.reason.startswith("sm_90: ") and kit.method == "cuda")
    )
    for tokens in (1, 1, 20, 8192) if has_epilogue and kit.on_gpu else (3, 3):
        hidden, y = hidden_of(kit, mlp, x := random(rng, (tokens, HIDDEN), dtype))
        assert_gated(kit, mlp.gate_up_proj, gate, x, hidden)
        assert same_bytes(y, kit.array(mlp.down_proj(kit.tensor(hidden))))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["Linear", "ColumnParallelLinear", "MoTLinear", "GatedMLP"])
def test_a_residual(cpu_kit, rng, kind, dtype):
    kit, (gate, up, down) = cpu_kit, linears(cpu_kit, rng, dtype)
    floats = {"MoTLinear": [gate, up], "GatedMLP": [gate, up, down]}.get(kind, [gate])
    layer, x = (
        getattr(kit.ql, kind).from_float(*floats, "wint8"),
        kit.tensor(random(rng, (2, 3, HIDDEN), dtype)),
    )
    lists = [kit.tensor(np.int32(rows)) for rows in ([0, 5], [1, 2, 3])] if kind == "MoTLinear" else []
    y = kit.array(layer(x, *lists))
    residual = random(rng, y.shape, dtype)
    found = layer(x, *lists, residual=(given := kit.tensor(residual)))
    assert same_bytes(kit.array(found), (np.float32(y) + np.float32(residual)).astype(y.dtype))
    assert same_bytes(kit.array(given), residual)
    with pytest.raises(ValueError, match="residual must have shape"):
        layer(x, *lists, residual=given[0])
    with pytest.raises(TypeError, match=f"residual must have dtype {dtype}"):
        layer(x, *lists, residual=kit.tensor(np.float16(residual)))


@pytest.mark.parametrize("scheme", [None, "wint8"])
def test_ranks_add_up_to_the_whole(cpu_kit, rng, scheme):
    kit, floats = cpu_kit, linears(cpu_kit, rng, biases=(False, False, True))
    x = kit.tensor(random(rng, (5, HIDDEN)))
    ranks = [
        kit.ql.GatedMLP.from_float(*floats, scheme, tp_rank=r, tp_size=2, reduce_results=False)
        for r in (0, 1)
    ]
    whole = kit.array(kit.ql.GatedMLP.from_float(*floats, scheme)(x, residual=x))
    assert_near(sum(kit.array(rank(x, residual=x)) for rank in ranks), whole)


def test_mot_is_each_experts_mlp(cpu_kit, rng):
    kit, experts = cpu_kit, [linears(cpu_kit, rng) for _ in range(2)]
    mlp, lists = kit.ql.MoTGatedMLP.from_float(*experts, "wint4", activation="gelu"), pairs.split(rng)
    x = kit.tensor(random(rng, (11, HIDDEN)))
    expected = kit.array(x)
    for floats, rows in zip(experts, lists, strict=True):
        expected[rows] += kit.array(kit.ql.GatedMLP.from_float(*floats, "wint4", activation="gelu")(x))[rows]
    assert_near(kit.array(mlp(x, *map(kit.tensor, lists), residual=x)), expected)


@pytest.mark.parametrize("gate", GATES, ids=lambda gate: gate.function)
def test_gradients(cpu_kit, rng, gate):
    kit, options = cpu_kit, {"activation": gate.function, "swiglu_limit": min(gate.limit, 1e4)}
    mlp = kit.ql.GatedMLP.from_float(*linears(kit, rng, biases=[False] * 3), "wint4", **options)
    first, second = (kit.weight_array(one.dequantized_weight()).astype(float) for one in mlp.children())
    values, step = random(rng, (3, HIDDEN)), 1e-7 * rng.standard_normal((3, HIDDEN))

    def total(x):
        return (reference.gated(gate, *np.split(x @ first.T, 2, -1)) @ second.T + x).sum()

    mlp(x := kit.trainable(values), residual=x).sum().backward()
    assert (kit.array(x.grad) * step).sum() == pytest.approx(
        (total(values + step) - total(values - step)) / 2, 1e-3
    )


def test_it_is_saved_as_three_linears_and_loads(cpu_kit, rng, tmp_path):
    kit, floats, x = cpu_kit, linears(cpu_kit, rng), cpu_kit.tensor(random(rng, (3, HIDDEN)))
    mlp = kit.ql.GatedMLP.from_float(*floats, "block_wise_fp8")
    kit.ql.save_checkpoint(mlp, tmp_path)
    plain = kit.Module()
    plain.gate_proj, plain.up_proj, plain.down_proj = floats
    kit.ql.load_checkpoint(plain, tmp_path)
    built, stated, loaded = (
        kit.ql.GatedMLP(HIDDEN, INNER, True, c) for c in ("block_wise_fp8",) * 2 + (None,)
    )
    for layer, part, shard_id in zip(
        (built.gate_up_proj, *built.children()), floats, (0, 1, None), strict=True
    ):
        load(layer, {"weight": part.weight, "bias": part.bias}, shard_id)
    kit.load(stated, mlp.state_dict())
    kit.ql.load_checkpoint(loaded, tmp_path)
    for other in built, stated, loaded, copy.deepcopy(mlp), pickle.loads(pickle.dumps(mlp)):
        assert same_bytes(kit.array(other(x)), kit.array(mlp(x)))
    assert same_bytes(kit.state(plain.down_proj), kit.state(mlp.down_proj))


def test_refusals(cpu_kit, rng):
    make, (gate, up, down) = cpu_kit.ql.GatedMLP.from_float, linears(cpu_kit, rng)
    with pytest.raises(ValueError, match="activation must be one of"):
        make(gate, up, down, "wint4", activation="relu")
    with pytest.raises(ValueError, match="the weight of up must have shape"):
        make(gate, down, up, "wint4")
    with pytest.raises(ValueError, match=r"up differs .* bias"):
        make(*linears(cpu_kit, rng, biases=(True, False, True)), "wint4")
    with pytest.raises(TypeError, match="three linears"):
        cpu_kit.ql.MoTGatedMLP.from_float([gate, up], [gate, up], "wint4")
    with pytest.raises(RuntimeError, match=r"GatedMLP\.gate_up_proj never loaded"):
        cpu_kit.ql.GatedMLP(HIDDEN, INNER, quant_config="wint4")(cpu_kit.tensor(random(rng, (1, HIDDEN))))


def test_a_hook_sees_both_halves(torch_cpu, rng):
    mlp, seen = torch_cpu.ql.GatedMLP.from_float(*linears(torch_cpu, rng), "wint4"), []
    expected = mlp(x := torch_cpu.tensor(random(rng, (3, HIDDEN))))
    mlp.gate_up_proj.register_forward_hook(lambda _, x, y: seen.append(y.shape))
    assert_near(mlp(x).numpy(), expected.numpy())
    assert seen == [(3, 2 * INNER)]


def test_it_compiles(torch_cpu, paddle_cpu, rng):
    def static(mlp):
        def block(x):
            return mlp(x, residual=x)

        return paddle_cpu.lib.jit.to_static(block, full_graph=True)

    def compiled(mlp):
        return torch_cpu.lib.compile(lambda x: mlp(x, residual=x), fullgraph=True, backend="aot_eager")

    for kit, graph_of in (torch_cpu, compiled), (paddle_cpu, static):
        mlp, x = kit.ql.GatedMLP.from_float(*linears(kit, rng), "wint4"), kit.tensor(random(rng, (3, HIDDEN)))
        assert same_bytes(kit.array(graph_of(mlp)(x)), kit.array(mlp(x, residual=x)))


def test_what_it_could_not_keep_is_named(cpu_kit, rng):
    kit, (gate, *others) = cpu_kit, linears(cpu_kit, rng)
    with pytest.raises(TypeError, match="takes no skip_bias_add"):
        kit.ql.GatedMLP.from_float(gate, *others, "wint8", skip_bias_add=True)
    gate.register_forward_pre_hook(lambda *_: None)
    with pytest.warns(UserWarning, match=r"it has hooks.* not copied"):
        kit.ql.GatedMLP.from_float(gate, *others, "wint8")


def test_gpt_oss_s_gate_has_its_limit(cpu_kit, rng):
    kit, three, x = cpu_kit, linears(cpu_kit, rng), cpu_kit.tensor(random(rng, (3, HIDDEN), scale=20))
    default, seven, none = (
        kit.array(kit.ql.GatedMLP.from_float(*three, "wint8", activation="swigluoai", swiglu_limit=limit)(x))
        for limit in (None, 7, np.inf)
    )
    assert same_bytes(default, seven) and not same_bytes(default, none)
