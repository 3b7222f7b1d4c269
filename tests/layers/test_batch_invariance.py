"""With QLAYERS_BATCH_INVARIANT=1, a token's output has the same bits whatever else is in the batch."""

import numpy as np
import pytest

import qlayers
from tests.checks import CONFIGS, assert_layer
from tests.conftest import CPU_KITS, GPU_KITS, make_kit
from tests.fusion.test_fuse import K, block_of, gate
from tests.kits import random, same_bytes
from tests.layers.moe.mixtures import Mixture
from tests.layers.mot import pairs

VARIABLE = "QLAYERS_BATCH_INVARIANT"
SCHEMES = "wint4-g128", "block_wise_fp8", "wfp8afp8", "w4a8", "nvfp4-static"


@pytest.fixture(autouse=True)
def invariant(monkeypatch):
    monkeypatch.setenv(VARIABLE, "1")


@pytest.fixture(params=[kit for kit in CPU_KITS + GPU_KITS if not kit.id.endswith(("framework", "sm89"))])
def kit(request, monkeypatch):
    return make_kit(*request.param, monkeypatch)


def batches(kit, rng):
    """Rows of the largest batch. Other tokens, other places and other counts take other kernels."""
    counts = (1, 3, 20, 130, 700) if kit.on_gpu else (1, 1, 2, 7, 70)
    return counts[-1], [rng.permutation(counts[-1])[:count] for count in counts]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "bfloat16") for name in SCHEMES), ("wint8-g-1", "float16"), ("wfp8", "float32")],
)
def test_dense(kit, rng, name, dtype):
    n, k = (1024, 4096) if kit.on_gpu else (72, 1280)
    layer = kit.layer(random(rng, (n, k), dtype, 0.03), CONFIGS[name], random(rng, n, dtype))
    assert "batch-invariant" in layer.method.reason
    tokens, subsets = batches(kit, rng)
    y = assert_layer(kit, layer, x := random(rng, (tokens, k), dtype))
    for rows in subsets:
        assert same_bytes(kit.array(layer(kit.tensor(x[rows]))), y[rows]), len(rows)


@pytest.mark.parametrize("is_fused", [False, True])
def test_an_mlp_trains_on_the_bits_of_its_rollouts(kit, rng, is_fused):
    x = random(rng, (7, K))
    if is_fused:
        mlp = kit.ql.fuse(block_of(kit, rng, gate))
    else:
        mlp = kit.ql.GatedMLP.from_float(*(kit.float_linear(random(rng, (K, K))) for _ in range(3)), "wint4")
    rollout, trained = kit.array(mlp(kit.tensor(x))), kit.trainable(x)
    mlp.train()
    (y := mlp(trained)).sum().backward()
    assert same_bytes(kit.array(y.detach()), rollout) and kit.array(trained.grad).all()


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_a_gate_that_is_no_epilogue(kit, rng, monkeypatch, activation):
    linears = [kit.float_linear(random(rng, shape, scale=0.2)) for shape in ((50, 72), (50, 72), (72, 50))]
    mlp = kit.ql.MoTGatedMLP.from_float(linears, linears, "wint8", activation=activation)
    monkeypatch.delenv(VARIABLE)
    y = kit.array(mlp(kit.tensor(x := random(rng, (60, 72)))))
    assert all(same_bytes(kit.array(mlp(kit.tensor(x[[row]]))), y[[row]]) for row in range(60))


def test_layers_keep_their_promise_when_they_are_fused_or_cast(kit, rng, monkeypatch):
    block, (mot, _) = block_of(kit, rng, gate), pairs.loaded(kit, rng, None, "float32", n=256, k=256)
    monkeypatch.delenv(VARIABLE)
    for layer in kit.ql.fuse(block).up, kit.cast(mot, "bfloat16"):
        assert "batch-invariant" in layer.method.reason
    y = kit.array(block.up(kit.tensor(x := random(rng, (7, K)))))
    assert same_bytes(kit.array(block.up(kit.tensor(x[:1]))), y[:1])


def test_the_default_is_not(torch_cpu, rng, monkeypatch):
    monkeypatch.setenv(VARIABLE, "0")
    layer, x = torch_cpu.layer(random(rng, (72, 1280)), "wint4"), torch_cpu.tensor(random(rng, (2, 1280)))
    assert "invariant" not in layer.method.reason and not layer(x[:1]).equal(layer(x)[:1])


def test_a_graph_keeps_the_promise_that_its_layer_was_made_with(torch_cpu, rng, monkeypatch):
    layer, x = torch_cpu.layer(random(rng, (72, 1280)), "wint4"), torch_cpu.tensor(random(rng, (2, 1280)))
    monkeypatch.delenv(VARIABLE)
    assert torch_cpu.lib.compile(layer, backend="eager", fullgraph=True)(x[:1]).equal(layer(x)[:1])


@pytest.mark.parametrize("name", [None, "wfp8afp8"])
def test_mot(kit, rng, name):
    layer, experts = pairs.loaded(kit, rng, name, "bfloat16" if kit.on_gpu else "float32", n=256, k=2048)
    tokens, subsets = batches(kit, rng)
    x, is_image = random(rng, (tokens, 2048), layer._input_dtype), rng.random(tokens) < 0.7

    def lists(rows):
        return np.flatnonzero(~is_image[rows]), np.flatnonzero(is_image[rows])

    y = pairs.assert_routes(kit, rng, layer, experts, x, lists(slice(None)))
    for rows in subsets:
        assert same_bytes(kit.array(pairs.call(kit, layer, x[rows], lists(rows))), y[rows]), len(rows)
    assert same_bytes(kit.array(layer(kit.tensor(x[~is_image]))), y[~is_image])


@pytest.mark.parametrize(("name", "scoring"), [("wint4-g128", "softmax"), ("block_wise_fp8", "sigmoid")])
def test_moe(kit, rng, name, scoring):
    mixture = Mixture(
        kit, rng, name, "bfloat16" if kit.on_gpu else "float32", 11, 1024 if kit.on_gpu else 160
    )
    layer = mixture.layer(3, scoring_func=scoring)
    assert "batch-invariant" in layer.method.reason
    tokens, subsets = batches(kit, rng)
    x, logits = mixture.inputs(tokens)
    y = kit.array(layer(kit.tensor(x), kit.tensor(logits)))
    assert np.isfinite(y.astype(float)).all()
    for rows in subsets if kit.on_gpu else [*subsets, *np.arange(tokens)[:, None]]:
        assert same_bytes(kit.array(layer(kit.tensor(x[rows]), kit.tensor(logits[rows]))), y[rows]), len(rows)


@pytest.mark.parametrize("name", ["tensor_wise_fp8", "nvfp4-a4"])
def test_a_scale_over_all_tokens_is_refused(cpu_kit, rng, name):
    with pytest.raises(ValueError, match=rf"{CONFIGS[name].name} .* cannot be batch-invariant.*input_scale"):
        cpu_kit.layer(random(rng, (64, 128)), CONFIGS[name])


def test_the_frameworks_products_are_refused(torch_cpu, rng, monkeypatch):
    weight, x = random(rng, (64, 128)), torch_cpu.tensor(random(rng, (2, 128)))
    with pytest.raises(ValueError, match=r"framework cannot serve: .* not batch-invariant"):
        qlayers.select_method("wint8", "xpu")
    with pytest.raises(ValueError, match=r"native cannot serve: .* not batch-invariant"):
        torch_cpu.ql.quantize(torch_cpu.weight(weight), "wint8", method="native")
    with pytest.raises(ValueError, match=r"unquantized layer .* not batch-invariant"):
        torch_cpu.layer(weight, None)(x)
    assert torch_cpu.ql.functional.fp8_per_token_quant(x)[0].shape == x.shape
    monkeypatch.setenv(VARIABLE, "yes")
    with pytest.raises(ValueError, match=f"{VARIABLE} must be 0 or 1"):
        torch_cpu.layer(weight, "wint8")
