"""What the MoT layers compute."""

import numpy as np
import pytest

from qlayers._config.schemes import SCHEMES
from tests.checks import CONFIGS, assert_product, stored_weight
from tests.kits import random, same_bytes
from tests.layers.mot.pairs import (
    K,
    N,
    assert_routes,
    build,
    call,
    expected,
    fill,
    loaded,
    share,
    split,
    stored,
)
from tests.layers.parallel.loads import act_order, load, uneven
from tests.ops.reference import Expert

EVERY_SCHEME = [{"wint4": "wint4-g128", "wint8": "wint8-g-1"}.get(name, name) for name in SCHEMES]


@pytest.mark.parametrize("name", [None, *EVERY_SCHEME])
def test_from_float(layer_kit, rng, name):
    kit, config = layer_kit, CONFIGS.get(name)
    floats = [(uneven(rng, (N, K), "bfloat16"), random(rng, N, "bfloat16")) for _ in range(2)]
    layer = kit.ql.MoTLinear.from_float(*(kit.float_linear(*pair) for pair in floats), config)
    assert layer.method.name == layer.gen_exp.method.name == kit.method
    plain = [kit.layer(weight, config, bias) for weight, bias in floats]
    states = [kit.state(one) for one in plain]
    assert same_bytes(kit.state(layer), states[0] | {f"gen_exp.{key}": a for key, a in states[1].items()})

    weights = [
        stored_weight(s, config, K) if config else np.float64(w)
        for s, (w, _) in zip(states, floats, strict=True)
    ]
    experts = [Expert(weight, bias) for weight, (_, bias) in zip(weights, floats, strict=True)]
    x = random(rng, (11, K), "bfloat16")
    assert_routes(kit, rng, layer, experts, x)
    assert_routes(kit, rng, layer, experts, x, (np.arange(11), np.arange(0)), layer(kit.tensor(x)))


@pytest.mark.parametrize(
    ("name", "dtype", "n", "k"),
    [
        (None, "float32", N, K),
        (None, "float16", 75, 203),
        ("static", "bfloat16", N, K),
        ("nvfp4-static", "bfloat16", N, K),
        ("block_wise_fp8", "bfloat16", 192, 320),
        ("mxfp8", "bfloat16", N, 352),
    ],
)
def test_each_expert_has_its_own_loaders_and_scales(kit, rng, name, dtype, n, k):
    assert_routes(kit, rng, *loaded(kit, rng, name, dtype, n=n, k=k))


def test_any_lists(layer_kit, rng):
    kit, x = layer_kit, random(rng, (2, 6, K), "bfloat16")
    layer, experts = loaded(kit, rng, None, "bfloat16", (False, True))
    for text, vae in [
        ([], [3, 11, 0]),
        ([7, 2], []),
        ([], []),
        ([5, 1, 1, 9], [9, 4]),
        ([12, -1, 3], [8, 400]),
    ]:
        assert_routes(kit, rng, layer, experts, x, (np.int32(text), np.int64(vae)))
    order = rng.permutation(12)
    y = layer(kit.tensor(x), kit.tensor(order)[::2], kit.tensor(np.int32(order))[1::4])
    assert_routes(kit, rng, layer, experts, x, (order[::2], order[1::4]), y)
    assert list(call(kit, layer, x[:, :0], (order[:0], order[:0])).shape) == [2, 0, N]


def test_zero_input_gives_the_bias(layer_kit, rng):
    kit, (layer, _) = layer_kit, loaded(layer_kit, rng, "static", "bfloat16")
    for expert in layer, layer.gen_exp:
        load(expert, {"bias": np.ones(N, np.float32), "input_scale": np.float32([0.01])})
    assert (
        kit.array(call(kit, layer, random(rng, (11, K), "bfloat16", 0), split(rng, neither=0))) == 1
    ).all()


@pytest.mark.parametrize("name", [None, "wint4-g32-zeros", "static"])
def test_column_shards(layer_kit, rng, name):
    kit, options = layer_kit, {"quant_config": CONFIGS.get(name), "params_dtype": "bfloat16", "tp_size": 2}
    qkv = build(kit, "QKV", K, 16, 4, 1, True, True, tp_rank=1, **options)
    assert_routes(kit, rng, qkv, share(fill(kit, rng, qkv, name), np.r_[32:96]))
    merged = build(kit, "MergedColumn", K, [80, 48], False, True, tp_rank=0, **options)
    assert_routes(kit, rng, merged, share(fill(kit, rng, merged, name), np.r_[:40, 80:104]))
    assert isinstance(qkv, kit.ql.QKVParallelLinear) and qkv.gen_exp.num_kv_head_replicas == 2


@pytest.mark.parametrize(("name", "k"), [(None, 2 * K), ("wint4-g128", 2 * K), ("wint4-g32-zeros", 200)])
def test_row_shards_that_cut_groups(layer_kit, rng, name, k):
    """Only the first rank adds the biases. At K = 200 the second has a column map."""
    kit, options = layer_kit, {"quant_config": CONFIGS.get(name), "params_dtype": "bfloat16", "tp_size": 2}
    for rank in range(2):
        layer = build(kit, "Row", k, N, True, True, tp_rank=rank, reduce_results=False, **options)
        columns = slice(rank * k // 2, (rank + 1) * k // 2)
        assert_routes(kit, rng, layer, share(fill(kit, rng, layer, name), columns=columns, bias=not rank))


def test_experts_with_different_column_orders(layer_kit, rng):
    kit, config = layer_kit, CONFIGS["wint4-g32-zeros"]
    options = {
        "params_dtype": "bfloat16",
        "act_order": True,
        "reduce_results": False,
        "tp_rank": 1,
        "tp_size": 2,
    }
    layer, experts = build(kit, "Row", K, N, quant_config=config, **options), []
    for expert in layer, layer.gen_exp:
        state, values = act_order(kit, rng, N, K, config, "bfloat16")
        load(expert, state)
        experts.append(Expert(values[:, K // 2 :]))
    assert_routes(kit, rng, layer, experts)
    x = random(rng, (2, 3, K // 2), "bfloat16")
    for text, vae in ([0, 1, 9], [1, 5]), ([], [2]), ([], []):
        assert_routes(kit, rng, layer, experts, x, (np.int32(text), np.int32(vae)))
    assert list(call(kit, layer, x[:0], split(rng))[0].shape) == [0, 3, N]


def test_experts_with_different_scale_dtypes(layer_kit, rng):
    kit = layer_kit
    layer = build(kit, "", K, N, quant_config="wint4", params_dtype="bfloat16")
    states, experts = zip(
        *(stored(kit, rng, "wint4-g128", dtype=d, bias=False) for d in ("bfloat16", "float32")), strict=True
    )
    load(load(layer, states[0]).gen_exp, states[1])
    assert kit.state(layer)["gen_exp.weight_scale"].dtype != kit.state(layer)["weight_scale"].dtype
    assert_routes(kit, rng, layer, experts)


@pytest.mark.parametrize("biases", [(True, True), (True, False), (False, True), (False, False)])
def test_the_bias_is_added_or_returned_by_token(layer_kit, rng, biases):
    kit, x, lists = layer_kit, random(rng, (2, 6, K), "bfloat16"), split(rng, 12)
    layer = build(kit, "Row", K, N, *biases, params_dtype="bfloat16")
    experts = fill(kit, rng, layer, None)
    y, bias = call(kit, layer, x, lists)
    assert_routes(kit, rng, layer, experts, x, lists, y)
    assert bias is None

    layer.skip_bias_add = True
    y, bias = call(kit, layer, x, lists)
    assert_routes(kit, rng, layer, share(experts, bias=False), x, lists, y)
    assert layer(kit.tensor(x))[1] is layer.bias
    if any(biases):
        table = np.array(
            [np.zeros(N) if e.bias is None else e.bias for e in experts] + [np.zeros(N)], x.dtype
        )
        assert same_bytes(kit.array(bias), table[expected(layer, experts, x, lists)[2]].reshape(2, 6, N))
        assert list(call(kit, layer, x[:, :0], lists)[1].shape) == [2, 0, N]
    else:
        assert bias is None
    layer.return_bias = False
    assert same_bytes(kit.array(call(kit, layer, x, lists)), kit.array(y))


@pytest.mark.parametrize(
    ("name", "dtype", "skip"),
    [(None, "float32", False), ("wint4-g128", "bfloat16", False), (None, "float16", True)],
)
def test_gradients_reach_x_and_unfrozen_biases(layer_kit, rng, name, dtype, skip):
    kit, x, lists = layer_kit, random(rng, (2, 6, K), dtype), split(rng, 12)
    layer, experts = loaded(kit, rng, name, dtype, skip_bias_add=skip, return_bias=True)
    # Small whole numbers, whose sums are exact in any dtype.
    grad, owners = rng.integers(-4, 5, (12, N)).astype(x.dtype), expected(layer, experts, x, lists)[2]

    def backward(leaf):
        y, bias = layer(leaf, *map(kit.tensor, lists))
        assert same_bytes(kit.array(y), frozen)
        outputs = [t for t in (y, bias) if kit.framework.needs_gradient(t, None)]
        kit.lib.autograd.backward(outputs, [kit.tensor(grad.reshape(2, 6, N)) for _ in outputs])

    frozen = kit.array(call(kit, layer, x, lists)[0])
    backward(leaf := kit.trainable(x))
    found = kit.array(leaf.grad).reshape(12, K)
    assert not found[owners < 0].any()
    for index, expert in enumerate(experts):
        assert_product(found[owners == index], grad[owners == index], expert.weight.T)

    setattr(
        layer.gen_exp.bias, *(("requires_grad", True) if kit.name == "torch" else ("stop_gradient", False))
    )
    backward(kit.tensor(x))
    assert np.array_equal(
        np.float64(kit.array(layer.gen_exp.bias.grad)), np.float64(grad[owners == 1]).sum(0)
    )
    assert layer.bias.grad is None


def test_bad_calls(host_kit, rng):
    kit, (layer, experts) = host_kit, loaded(host_kit, rng, None)
    x, indices = kit.tensor(random(rng, (4, K))), kit.tensor(np.arange(2))
    for operands, message in [
        ((x, indices), "both text_indices and vae_indices"),
        ((x, None, indices), "both text_indices and vae_indices"),
        ((x[:, :8], indices, indices), rf"x must have shape \[..., {K}\]"),
        ((kit.tensor(random(rng, (4, K), "float16")), indices, indices), "x must have dtype float32"),
        ((x, indices > 0, indices), "text_indices must have dtype int32 or int64"),
        ((x, indices, [1]), "vae_indices must be a .* tensor"),
        (((x, x), indices, indices), r"not \(codes, scales\)"),
        (((x, x),), r"not \(codes, scales\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(*operands)
    assert_routes(kit, rng, layer, experts)
    kit.cast(layer.gen_exp, "float16")
    with pytest.raises(TypeError, match="gen_exp must have its layer's dtype float32"):
        layer(x, indices, indices)
    kit.cast(layer, "float32")
    # torch's `weight` reads as floats, and so refuses at once.
    with pytest.raises((RuntimeError, ValueError), match=r"weight (cannot be assigned|must have shape)"):
        layer.gen_exp.weight = kit.framework.parameter(x)
        layer(x, indices, indices)


def test_bad_layers(host_kit, rng):
    kit, text = host_kit, host_kit.float_linear(random(rng, (8, 16)))
    for kind, other, message in [
        ("MoTLinear", kit.float_linear(random(rng, (16, 8))), "gen_linear must have shape"),
        (
            "MoTLinear",
            kit.float_linear(random(rng, (8, 16), "float16")),
            "gen_linear must have dtype float32",
        ),
        ("MoTLinear", None, "expected a .*Linear"),
        ("MoTQKVParallelLinear", text, "has several parts"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            getattr(kit.ql, kind).from_float(text, other, None)
    with pytest.raises(TypeError, match="pass quant_config by name"):
        kit.ql.MoTRowParallelLinear(16, 8, False, "wint4")
