import json
import re

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from qlayers import assert_parity
from tests.checks import ROOT, run_python
from tests.kits import random
from tests.parity.models import GROUPS, SHAPES, build, float_weights, tokens


@pytest.fixture
def finding(qlayers):
    def find(*arguments):
        report = qlayers.report("compare", *arguments, status=1)
        return report["first_divergence"], report["cause"]

    return find


@pytest.mark.parametrize("config", [None, "wint4", "w8a8", "wfp8afp8", "mxfp4"])
@pytest.mark.parametrize("layout", [{}, {"fused": True}, {"fused": True, "groups": GROUPS}], ids=str)
def test_a_faithful_port_agrees(torch_cpu, kit, recorded, config, layout):
    a = recorded(torch_cpu, torch_cpu.ql.quantize_model(build(torch_cpu), config))
    b = recorded(kit, kit.ql.quantize_model(build(kit, **layout), config))
    for report in assert_parity(a, b), assert_parity(b, a):
        errors = {layer["path"]: layer["weight_error"] for layer in report["layers"]}
        assert all(errors[f"{block}.{name}"] < 1e-7 for block in "01" for name in SHAPES)
        assert report["first_divergence"] is None and not any("only" in note for note in report["notes"])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrower_dtype_is_explained_but_hides_no_wrong_weight(
    torch_cpu, paddle_cpu, recorded, finding, dtype
):
    a, x, weights = recorded(paddle_cpu, build(paddle_cpu)), tokens(torch_cpu, dtype=dtype), float_weights()
    report = assert_parity(a, recorded(torch_cpu, build(torch_cpu, dtype=dtype), x))
    assert max(layer["error"] for layer in report["layers"]) > 1e-4
    weights[1]["up_proj"][0][:] *= 1.05
    assert finding(a, recorded(torch_cpu, build(torch_cpu, weights, dtype=dtype), x)) == (
        "1.up_proj",
        "weights",
    )


@pytest.mark.parametrize("name", ["SiLU", "ReLU", "Tanh", "Sigmoid", "Hardswish", "Tanhshrink"])
def test_nor_a_wrong_activation(torch_cpu, rng, recorded, finding, name):
    kit, nn = torch_cpu, torch_cpu.nn
    matrices, x = random(rng, (4, 64, 64), scale=0.125), kit.tensor(random(rng, (50, 64)))

    def run(activation, dtype):
        model = nn.Sequential(*map(kit.float_linear, matrices), getattr(nn, activation)())
        return recorded(kit, model.to(dtype), x.to(dtype))

    assert_parity(a := run(name, kit.lib.float32), run(name, kit.lib.bfloat16))
    assert finding(a, run("GELU", kit.lib.bfloat16)) == ("4", "layer")


def test_codes_from_two_dtypes_are_explained(torch_cpu, recorded):
    a, b = (
        recorded(torch_cpu, torch_cpu.ql.quantize_model(build(torch_cpu, dtype=d), "wint4"), x)
        for d in ("float32", "float16")
        for x in [tokens(torch_cpu, dtype=d)]
    )
    with pytest.raises(AssertionError, match="quantizing in float32 and in float16 gives different codes"):
        assert_parity(a, b)


def one_weight(block):
    block["k_proj"][0][5, 7] += 0.01


def no_bias(block):
    block["down_proj"] = block["down_proj"][:1]


WEIGHT_MISTAKES = {
    "k_proj": one_weight,
    "down_proj": no_bias,
    "v_proj": lambda block: block["v_proj"][1].fill(0),
    "o_proj": lambda block: block.update(o_proj=(block["o_proj"][0].T, block["o_proj"][1])),
    "gate_proj": lambda block: block.update(gate_proj=block["up_proj"], up_proj=block["gate_proj"]),
    "up_proj": lambda block: block["up_proj"][0][3].fill(np.nan),
}


@pytest.mark.parametrize("name", WEIGHT_MISTAKES)
@pytest.mark.parametrize("fused", [False, True])
def test_a_wrong_weight_is_found(torch_cpu, paddle_cpu, recorded, finding, name, fused):
    WEIGHT_MISTAKES[name]((weights := float_weights())[1])
    a, b = recorded(torch_cpu, build(torch_cpu)), recorded(paddle_cpu, build(paddle_cpu, weights, fused))
    assert finding(a, b) == finding(b, a) == (f"1.{name}", "weights")


@pytest.mark.parametrize("config", [None, "wint8"])
@pytest.mark.parametrize(
    ("plant", "expected"),
    [
        (lambda block: setattr(block.norm, "eps", 1e-3), ("1.norm", "layer")),
        (lambda block: setattr(block, "score_scale", 1.001), ("1.o_proj", "input")),
        (lambda block: setattr(block, "residual_scale", 1.001), ("1", "layer")),
    ],
    ids=["in a layer", "between layers", "after the last layer"],
)
def test_wrong_code_is_found(torch_cpu, paddle_cpu, recorded, finding, config, plant, expected):
    port = paddle_cpu.ql.quantize_model(build(paddle_cpu, fused=True), config)
    plant(port[1])
    a = recorded(torch_cpu, torch_cpu.ql.quantize_model(build(torch_cpu), config))
    assert finding(a, recorded(paddle_cpu, port)) == expected


def test_other_inputs_and_other_shapes(host_kit, recorded, finding):
    kit, a = host_kit, recorded(host_kit, build(host_kit))
    assert finding(a, recorded(kit, build(kit), tokens(kit) * 1.001)) == ("0.norm", "input")
    assert finding(a, recorded(kit, build(kit), tokens(kit, 8))) == ("0.norm", "input")
    wide, narrow = (recorded(kit, kit.nn.Sequential(kit.nn.Linear(64, n))) for n in (8, 7))
    assert finding(wide, narrow) == ("0", "weights")


def test_other_schemes(host_kit, recorded):
    def of(config):
        return recorded(host_kit, host_kit.ql.quantize_model(build(host_kit), config))

    with pytest.raises(AssertionError, match=r"0\.q_proj\nCause: weights.*schemes are float and wint8"):
        assert_parity(of(None), of("wint8"))
    assert_parity(of(None), of("wint8"), tolerance=0.02)
    with pytest.raises(AssertionError, match=r"Cause: layer.*activations are float8_e4m3fn and float"):
        assert_parity(of("wfp8afp8"), of({"name": "wfp8afp8", "activations": None}))


def mixture(kit, change=0.0):
    rng = np.random.default_rng(0)
    w13, w2 = random(rng, (4, 64, 64), scale=0.1), random(rng, (4, 64, 32), scale=0.1)
    w2[2, 3, 4] += change
    stacks = (kit.tensor(w.swapaxes(1, 2) if kit.framework.transposed else w) for w in (w13, w2))
    return kit.ql.FusedMoE.from_float(*stacks, 2, "wint8")


def test_experts(torch_cpu, paddle_cpu, rng, recorded, finding, qlayers):
    def of(kit, logits, change=0.0):
        class Model(kit.Module):
            def forward(self, x):
                return self.moe(self.router(x), kit.tensor(logits))

        model = Model()
        model.router, model.moe = kit.nn.Identity(), mixture(kit, change)
        return recorded(kit, model)

    logits = random(rng, (9, 4))
    logits[0] = 5, 1, 1 - 2e-6, -5
    a = of(torch_cpu, logits)
    assert_parity(a, of(paddle_cpu, logits))
    assert finding(a, of(paddle_cpu, logits, 0.05)) == ("moe", "weights")
    assert finding(a, of(paddle_cpu, -logits)) == ("moe", "input")
    logits[0, 1:3] = logits[0, 2:0:-1]
    assert "rank the experts differently" in qlayers("compare", a, of(paddle_cpu, logits), status=1).out


def test_mot_layers_with_quantized_input(torch_cpu, paddle_cpu, rng, recorded, finding):
    text, image, order = random(rng, (8, 64)), random(rng, (8, 64)), rng.permutation(9)

    def of(kit, image):
        layer = kit.ql.MoTLinear.from_float(kit.float_linear(text), kit.float_linear(image), "wfp8afp8")
        x = kit.ql.functional.fp8_per_token_quant(tokens(kit))
        return recorded(kit, layer, x, kit.tensor(order[:4]), kit.tensor(order[4:]))

    assert_parity(a := of(torch_cpu, image), of(paddle_cpu, image))
    assert finding(a, of(paddle_cpu, image[::-1])) == ("(model)", "weights")


def test_paths_under_other_names(torch_cpu, paddle_cpu, recorded, finding, qlayers):
    def wrapped(kit, wrapper, fused=None):
        class Model(kit.Module):
            def forward(self, x):
                return getattr(self, wrapper)(x)

        setattr(model := Model(), wrapper, build(kit, fused=bool(fused)))
        for block in getattr(model, wrapper) if fused else ():
            children = vars(block).get("_sub_layers") or block._modules
            vars(block)["gate_up_proj"] = children[fused] = children.pop("gate_up_proj")
        return model

    a = recorded(torch_cpu, wrapped(torch_cpu, "model"))
    for model in build(paddle_cpu), wrapped(paddle_cpu, "llama", "up_gate_proj"):
        assert "model.1.up_proj" in [
            row["path"] for row in assert_parity(a, recorded(paddle_cpu, model))["layers"]
        ]
    fused = recorded(torch_cpu, build(torch_cpu, fused=True))
    assert not assert_parity(fused, recorded(paddle_cpu, model))["notes"][1:]

    model = wrapped(paddle_cpu, "model", "w13")
    b = recorded(paddle_cpu, model)
    assert f"only {b} has model.0.w13, model.1.w13" in assert_parity(a, b)["notes"]
    assert not qlayers.report("compare", a, b, "--rename", "w13=gate_up_proj")["notes"]
    mapping = {"w13": ["gate_proj", "up_proj"]}
    assert not assert_parity(a, recorded(paddle_cpu, model, packed_modules_mapping=mapping))["notes"]


def test_calls_are_matched_in_order_and_layers_can_be_skipped(host_kit, tmp_path, qlayers):
    kit, model = host_kit, build(host_kit)
    for name, scales in ("a", [1, 1, 1]), ("b", [1, 2]):
        with kit.ql.record(model, tmp_path / name):
            for model[1].residual_scale in scales:
                model(tokens(kit))
    text = qlayers("compare", tmp_path / "a", tmp_path / "b", status=1).out
    assert "First divergence: 1, in call 2\nCause: layer." in text and "has more calls of" in text
    assert re.search(r"^0\.q_proj \(call 2\) +0\.0e\+00 +0\.0e\+00 +0\.0e\+00 ", text, re.MULTILINE)
    text = qlayers("compare", tmp_path / "a", tmp_path / "b", "--skip", "re:1", "(model)", "typo").out
    assert "No divergence" in text and re.findall("no layer matches (.*)", text) == ["'typo'"]


def test_results_that_are_too_unlike_to_compare(torch_cpu, recorded, finding):
    kit, nn = torch_cpu, torch_cpu.nn

    def run(ending, *head):
        model = nn.Sequential(nn.Sequential(nn.LayerNorm(64)), *head)
        model.forward = lambda x: ending(nn.Sequential.forward(model, x))
        return recorded(kit, model, kit.lib.arange(384.0).reshape(6, 64))

    plain = run(lambda y: y)
    assert finding(plain, run(lambda y: y.mean(1))) == ("(model)", "layer")
    assert finding(plain, run(lambda y: y.long())) == ("(model)", "layer")
    assert_parity(plain, run(lambda y: (y.sum(), y)))
    notes = assert_parity(plain, run(lambda y: y, nn.Linear(64, 8)))["notes"]
    assert "the outputs of (model) are too unlike to be compared" in notes


def test_nan_on_both_sides_is_noted(host_kit, recorded):
    a, b = (recorded(host_kit, build(host_kit), tokens(host_kit) * np.nan) for _ in "ab")
    assert assert_parity(a, b)["notes"] == [f"{path} has NaN, first from 0.norm" for path in (a, b)]


def test_what_cannot_be_compared_is_an_error(torch_cpu, recorded, qlayers, tmp_path):
    a, bad = recorded(torch_cpu, build(torch_cpu)), tmp_path / "bad"
    unrelated = recorded(
        torch_cpu, torch_cpu.nn.Sequential(*[torch_cpu.nn.Identity()] * 3), torch_cpu.lib.ones(2)
    )
    assert "no layer to compare" in qlayers.error("compare", a, unrelated)
    assert "no layer to compare" in qlayers.error("compare", a, a, "--skip", "*")
    assert "tolerance must be" in qlayers.error("compare", a, a, "--tolerance", "nan")
    assert "expected OLD=NEW" in qlayers.error("compare", a, a, "--rename", "w13", status=2)
    assert f"there is no file {bad}" in qlayers.error("compare", a, bad)
    for content in b"", a.read_bytes()[:-1]:
        bad.write_bytes(content)
        assert f"{bad} is not a whole file that `record` wrote" in qlayers.error("compare", a, bad)
    with safe_open(a, "numpy") as file:
        description = json.loads(file.metadata()["qlayers_record"])
    for change, message in ({"format_version": 2}, "upgrade"), ({"calls": [{}]}, "is damaged"):
        save_file(load_file(a), bad, {"qlayers_record": json.dumps(description | change)})
        assert message in qlayers.error("compare", a, bad)


def test_a_record_of_format_1_compares_with_no_framework(paddle_cpu, recorded):
    old, new = ROOT / "tests/data/record-v1.safetensors", recorded(paddle_cpu, build(paddle_cpu, fused=True))
    code = f"from qlayers.cli import main; sys.exit(main(['compare', {str(old)!r}, {str(new)!r}]))"
    assert "No divergence in 19 calls" in run_python(code, blocked=["torch", "paddle"])


def test_a_square_linear_that_holds_its_weight_the_other_way_round(torch_cpu, paddle_cpu, rng, recorded):
    weight, gpt2 = random(rng, (64, 64)), pytest.importorskip("transformers.pytorch_utils").Conv1D(64, 64)
    gpt2.weight.data = torch_cpu.tensor(weight.T)
    assert_parity(recorded(torch_cpu, gpt2), recorded(paddle_cpu, paddle_cpu.float_linear(weight)))
