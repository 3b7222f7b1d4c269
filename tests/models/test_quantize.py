"""quantize_model."""

import copy
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from qlayers import get_config
from qlayers._models import quantize
from tests.checks import assert_layer, assert_product
from tests.kits import random, same_bytes


@pytest.fixture
def model(kit, rng):
    def linear():
        return kit.float_linear(random(rng, (64, 64), scale=0.1), random(rng, 64))

    def block():
        module = kit.Module()
        module.up_proj, module.down_proj = linear(), linear()
        return module

    model = kit.Module()
    model.layers = kit.nn.Sequential(*(block() for _ in range(11)))
    model.lm_head = linear()
    return model


def floats(kit, model):
    return [name for name, module in model.named_modules() if type(module) is kit.nn.Linear]


def test_swaps_in_place(kit, rng, model):
    expected = kit.state(kit.ql.Linear.from_float(model.layers[3].up_proj, "wint4"))
    model.eval()
    assert kit.ql.quantize_model(model, "wint4", skip=["lm_head"]) is model
    assert floats(kit, model) == ["lm_head"]
    assert same_bytes(kit.state(model.layers[3].up_proj), expected) and not model.layers[3].up_proj.training
    assert_layer(kit, model.layers[3].up_proj, random(rng, (2, 64)))


@pytest.mark.parametrize(
    "skip, left",
    [
        ("lm_head", ["lm_head"]),
        (["layers.1"], ["layers.1.up_proj", "layers.1.down_proj"]),
        (["layers.1*.up_proj"], ["layers.1.up_proj", "layers.10.up_proj"]),
        (["down_proj", "*head"], [*(f"layers.{i}.down_proj" for i in range(11)), "lm_head"]),
        ([r"re:.*\.[23]\.up.*"], ["layers.2.up_proj", "layers.3.up_proj"]),
    ],
)
def test_skip_patterns(kit, model, skip, left):
    assert floats(kit, kit.ql.quantize_model(model, "wint8", skip=skip)) == left


def test_a_pattern_that_matches_nothing_warns(kit, model):
    with pytest.warns(UserWarning, match="'head' matches no") as caught:
        kit.ql.quantize_model(model, "wint8", skip=["head"])
    assert caught[0].filename == __file__


def test_overrides(kit, model):
    overrides = {"layers.0": None, "down_proj": {"name": "wint4", "group_size": 32}, "layers.1": "wint4"}
    kit.ql.quantize_model(model, "wint8", overrides=overrides)
    assert floats(kit, model) == ["layers.0.up_proj", "layers.0.down_proj"]
    assert model.layers[1].down_proj.quant_config == get_config("wint4", group_size=32)
    assert model.layers[1].up_proj.quant_config == get_config("wint4")
    assert model.lm_head.quant_config == get_config("wint8")


def test_tied_weights_stay_tied(kit, rng, model):
    model.embedding = kit.nn.Embedding(64, 64)
    model.embedding.weight = model.lm_head.weight
    first, second, third = model.layers[0], model.layers[1], model.layers[2]
    first.down_proj.weight = first.up_proj.weight
    second.down_proj = second.up_proj
    third.down_proj.weight = third.up_proj.weight
    third.bias = model.layers[4].up_proj.bias
    kit.ql.quantize_model(model, "wint4", skip=["layers.2.up_proj"])

    assert floats(kit, model) == ["layers.2.up_proj", "layers.2.down_proj", "lm_head"]
    assert model.lm_head.weight is model.embedding.weight and model.layers[4].up_proj.bias is third.bias
    assert second.down_proj is second.up_proj
    for block in (first, copy.deepcopy(first).to("cpu").to(kit.device)):
        assert block.up_proj.weight.data_ptr() == block.down_proj.weight.data_ptr()
        assert_layer(kit, block.down_proj, random(rng, (2, 64)))


def test_each_float_weight_is_freed_as_it_goes(kit, model, monkeypatch):
    alive, counts = [weakref.ref(m) for m in model.modules() if type(m) is kit.nn.Linear], []
    quantize_by = quantize.quantize_by

    def counting(*arguments):
        counts.append(sum(reference() is not None for reference in alive))
        return quantize_by(*arguments)

    monkeypatch.setattr(quantize, "quantize_by", counting)
    kit.ql.quantize_model(model, "wint4")
    assert counts == list(range(23, 0, -1))


def test_a_bad_weight_is_named_and_nothing_is_swapped(kit, model):
    model.layers[9].up_proj = kit.float_linear(np.full((4, 4), np.inf, np.float32))
    with pytest.raises(ValueError, match=r"layers\.9\.up_proj holds NaN or inf"):
        kit.ql.quantize_model(model, "wint4")
    assert len(floats(kit, model)) == 23


def test_a_linear_that_does_more_stays_float(kit, model):
    model.lm_head.register_forward_pre_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="lm_head stays float because it has hooks"):
        kit.ql.quantize_model(model, "wint8")
    assert floats(kit, model) == ["lm_head"]


def test_a_weight_that_its_parent_reads_is_quantized(kit, rng):
    class Reader(kit.Module):
        def forward(self, x):
            return x @ self.proj.weight

    model, x = Reader(), random(rng, (3, 32))
    model.proj = kit.float_linear(random(rng, (32, 32)))
    kit.ql.quantize_model(model, "wint4")
    assert_product(
        kit.array(model(kit.tensor(x))), x, np.float64(kit.array(model.proj.dequantized_weight()).T)
    )


def test_routers_stay_float_unless_named(kit, rng, model):
    model.chooser = type("TopKRouter", (kit.Module,), {})()
    model.chooser.classifier = kit.float_linear(random(rng, (8, 8)))
    assert floats(kit, kit.ql.quantize_model(model, "wint8")) == ["chooser.classifier"]
    assert not floats(kit, kit.ql.quantize_model(model, None, overrides={"classifier": "wint8"}))


def test_a_gate_is_a_router_only_beside_experts(kit, rng):
    model = kit.Module()
    model.moe, model.mlp = kit.Module(), kit.Module()
    model.moe.gate, model.moe.experts, model.mlp.gate = (kit.float_linear(random(rng, (8, 8))) for _ in "abc")
    assert floats(kit, kit.ql.quantize_model(model, "wint8")) == ["moe.gate"]
    assert not floats(kit, kit.ql.quantize_model(model, None, overrides={"gate": "wint8"}))


def test_a_large_tensor_that_is_no_linears_is_named(kit):
    convolution = getattr(kit.nn, "Conv2D" if kit.name == "paddle" else "Conv2d")
    model = kit.nn.Sequential(convolution(8, 8, 3), kit.nn.Linear(8, 8)).to(kit.device)
    with pytest.warns(UserWarning, match=r"88% of the model stays float .*: Conv2.\.weight"):
        kit.ql.quantize_model(model, "wint8")


def test_a_transposed_tie_stays_float(torch_cpu):
    nn = torch_cpu.nn
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = nn.Parameter(model[0].weight.T)
    with pytest.warns(UserWarning, match="a different view of its weight"):
        assert floats(torch_cpu, torch_cpu.ql.quantize_model(model, "wint8")) == ["0", "1"]


def test_a_subclass_keeps_its_own_forward(kit, rng):
    class Scaled(kit.nn.Linear):
        def forward(self, x):
            return self.factor * super().forward(x)

    model, x = kit.nn.Sequential(Scaled(32, 8)).to(kit.device), kit.tensor(random(rng, (3, 32)))
    model[0].factor = 2
    with pytest.raises(TypeError, match="Scaled has a forward of its own"):
        kit.ql.Linear.from_float(model[0], "wint8")
    layer = kit.ql.quantize_model(model, "wint8")[0]
    expected = kit.array(2 * kit.ql.Linear.forward(layer, x))
    for held in (layer, copy.deepcopy(layer)):
        assert isinstance(held, Scaled) and held.quant_config.name == "wint8"
        np.testing.assert_array_equal(kit.array(held(x)), expected)


def test_fleets_layers_on_one_rank(paddle_cpu, rng, monkeypatch):
    from paddle.distributed import fleet
    from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear

    monkeypatch.setattr(fleet.fleet, "_user_defined_strategy", fleet.DistributedStrategy(), raising=False)
    options = {"mp_group": SimpleNamespace(nranks=1, rank=0), "has_bias": True}
    model = paddle_cpu.nn.Sequential(
        ColumnParallelLinear(64, 32, **options), RowParallelLinear(32, 8, **options)
    )
    expected = model(x := paddle_cpu.tensor(random(rng, (3, 64))))
    paddle_cpu.ql.quantize_model(model, "wint8")
    assert all(type(layer) is paddle_cpu.ql.Linear for layer in model)
    assert 0 < (model(x) - expected).abs().max() < 0.05


def test_progress_bar(kit, model, capsys):
    kit.ql.quantize_model(model, "wint8", progress=True)
    assert "/23" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*MultiheadAttention.in_proj_weight")
def test_torch_encoder_does_not_bypass_its_layers(torch_cpu):
    torch = torch_cpu.lib
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 64)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(x, src_key_padding_mask=padding)
    torch_cpu.ql.quantize_model(model, "wint8")
    with torch.no_grad():
        y = model(x, src_key_padding_mask=padding)
    assert 0 < (y - expected)[~padding].abs().max() < 0.02
