"""Which tensors `qlayers quantize` takes for linear weights."""

import copy

import numpy as np
import pytest

from qlayers._checkpoints.save.streaming import TAKES_ONE_BY_ONE
from tests.checkpoints.files import holder, linear, read
from tests.cli.models import float_folder
from tests.integrations import architectures
from tests.integrations.tiny_transformers import Auto, assert_same, hollow, saved, tiny
from tests.kits import random, same_bytes

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

SQUARE = 8, 8
TENSORS = {
    "embed_tokens.weight": ((20, 8), "embedding"),
    "wpe.weight": (SQUARE, "embedding"),
    "attention.relative_attention_bias.weight": (SQUARE, "embedding"),
    "lm_head.weight": ((20, 8), "tied"),
    "classifier.weight": ((2, 8), "head"),
    "mlp.gate.weight": ((4, 8), "router"),
    "mlp.router.proj.weight": ((4, 8), "router"),
    "mlp.shared_expert_gate.weight": ((1, 8), "router"),
    "mlp.experts.gate_up_proj": ((4, 16, 8), "fused_experts"),
    "mlp.experts.10.gate_proj.weight": ((4, 8), None),
    "moe.experts.0.w2.weight": ((8, 4), None),
    "h.c_fc.weight": ((8, 32), None),
    "h.c_proj.weight": (SQUARE, None),
    "t5.wi.weight": ((16, 8), None),
    "t5.wo.weight": ((8, 16), "read_directly"),
    "attention.wo.weight": (SQUARE, None),
    "mha.in_proj_weight": ((24, 8), "not_a_matrix"),
    "mha.out_proj.weight": (SQUARE, "read_directly"),
    "patch.proj.weight": ((8, 3, 2, 2), "not_a_matrix"),
    "mystery.weight": (SQUARE, "unknown"),
}


@pytest.fixture
def plan(qlayers, tmp_path):
    def run(shapes, *flags, refused=False, **config):
        tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
        source = float_folder(tmp_path / "float", tensors, model_type="any", **config)
        arguments = "quantize", source, "--scheme=wint8", "-o", tmp_path / "out", "--dry-run", *flags
        if refused:
            return qlayers.error(*arguments)
        report = qlayers.report(*arguments)
        return {f"{path}.weight": None for path in report["quantized"]} | {
            tensor["name"]: tensor["reason"] for tensor in report["float"]
        }

    return run


def test_names_and_patterns(plan):
    shapes, expected = ({name: pair[i] for name, pair in TENSORS.items()} for i in range(2))
    assert plan(shapes) == expected
    changed = {"mystery.weight": None, "t5.wo.weight": None, "t5.wi.weight": "skipped"}
    assert plan(shapes, "--include=mystery", "--include=t5", r"--skip=re:.*\.wi") == expected | changed
    assert plan(shapes, "--include=lm_head", tie_word_embeddings=False)["lm_head.weight"] is None

    firm = {"embedding", "tied", "fused_experts", "transposed", "not_a_matrix"}
    assert plan(shapes, "--include=*") == {
        name: why if why in firm else None for name, why in expected.items()
    }
    assert "cannot apply to lm_head.weight" in plan(shapes, "--include=lm_head", refused=True)


def test_orientation(plan):
    assert set(plan({"c_fc.weight": (32, 8), "c_proj.weight": (8, 32)}).values()) == {None}
    paddle = {"q_proj.weight": SQUARE, "up_proj.weight": (8, 32)}
    assert "as Paddle saves them" in plan(paddle, refused=True, hidden_size=8)
    assert "as Paddle saves them" in plan(paddle | {"up_proj.bias": (32,)}, refused=True)


SIZES = {"vocab_size": 48, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
MODELS = {
    "LlamaForCausalLM": SIZES | {"tie_word_embeddings": True},
    "GPTNeoXForCausalLM": SIZES,
    "BertForMaskedLM": SIZES,
    "T5ForConditionalGeneration": {
        "vocab_size": 48,
        "d_model": 64,
        "d_ff": 128,
        "num_layers": 1,
        "num_heads": 2,
    },
}


def saved_model(name, folder, **sizes):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**sizes)).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.filterwarnings("ignore:.*stays float")
@pytest.mark.parametrize("name", MODELS)
def test_real_architectures_load_here_and_in_transformers(qlayers, torch_cpu, tmp_path, name):
    ql, out = torch_cpu.ql, tmp_path / "out"
    floats = saved_model(name, tmp_path / "float", **MODELS[name])
    scheme = (
        "wfp8" if name.startswith("T5") else "wint8"
    )  # transformers cannot build a T5 with packed weights
    qlayers("quantize", tmp_path / "float", "--scheme", scheme, "-o", out)
    head = next(path for path, module in floats.named_modules() if module is floats.get_output_embeddings())
    expected = ql.quantize_model(copy.deepcopy(floats), scheme, rf"re:{head}|.*\.wo")
    ours = ql.load_checkpoint(type(floats)(floats.config), out)
    assert same_bytes(torch_cpu.state(ours), torch_cpu.state(expected))

    for path, layer in expected.named_modules():
        if isinstance(layer, ql.Linear):
            floats.get_submodule(path).weight.data = layer.dequantized_weight()
    theirs, report = type(floats).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    tokens = {"input_ids": torch.arange(8)[None]}
    tokens |= {"decoder_input_ids": tokens["input_ids"]} if floats.config.is_encoder_decoder else {}
    with torch.no_grad():
        torch.testing.assert_close(theirs(**tokens).logits, floats(**tokens).logits, rtol=0, atol=0)


def test_conv1d_is_turned(qlayers, torch_cpu, rng, tmp_path):
    kit, weights = torch_cpu, {"c_fc": random(rng, (128, 64)), "c_proj": random(rng, (64, 64))}
    source = float_folder(tmp_path / "float", {f"{name}.weight": w.T for name, w in weights.items()})
    qlayers("quantize", source, "--scheme=wint8", "-o", tmp_path / "out")
    model = holder(kit, **{name: linear(kit, *weight.shape) for name, weight in weights.items()})
    expected = holder(kit, **{name: kit.layer(weight, "wint8") for name, weight in weights.items()})
    assert same_bytes(kit.state(kit.ql.load_checkpoint(model, tmp_path / "out")), kit.state(expected))


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
def test_stacked_experts(qlayers, torch_cpu, tmp_path, kind):
    experts = {
        "num_local_experts": 4,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    }
    floats, out = tiny(kind, num_key_value_heads=2, **experts), tmp_path / "out"
    floats.save_pretrained(tmp_path / "float", save_original_format=False)
    arguments = (
        "quantize",
        tmp_path / "float",
        "--scheme=tensor_wise_fp8",
        "--skip=layers.1.mlp.experts.down_proj",
    )
    report = qlayers.report(*arguments, "-o", out)
    assert "model.layers.0.mlp.experts.3.up_proj" in report["quantized"]
    expected = torch_cpu.ql.quantize_model(floats, "tensor_wise_fp8", ["lm_head", "layers.1.mlp"])
    assert_same(torch_cpu.ql.load_checkpoint(hollow(out), out), expected)
    assert_same(Auto.from_pretrained(out), expected)


def test_transformers_finds_skipped_layers_under_its_own_names(qlayers, tmp_path):
    auto = transformers.AutoModelForImageTextToText
    vision = {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14, **SIZES}
    source = saved(
        tmp_path / "float", "llava", auto, text_config={"model_type": "llama", **SIZES}, vision_config=vision
    )
    flags = "--skip=vision_tower", "--skip=layers.0.mlp", "--override=o_proj=wint4,group_size=32"
    qlayers("quantize", source, "--scheme=wint8", *flags, "-o", tmp_path / "out")
    assert not any(auto.from_pretrained(tmp_path / "out", output_loading_info=True)[1].values())


def test_smollm2_from_the_hub_answers_in_plain_transformers(qlayers, tmp_path):
    from docs.examples import demo

    report = qlayers.report(
        "quantize", demo.MODEL, "--revision", demo.REVISION, "--scheme=wint8", "-o", tmp_path
    )
    assert len(report["quantized"]) == 30 * 7
    assert [tensor["name"] for tensor in report["float"]] == ["model.embed_tokens.weight"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32")
    logits = model(**tokenizer("The capital of France is", return_tensors="pt")).logits
    assert tokenizer.decode(logits[0, -1].argmax()) == " Paris"


@pytest.mark.parametrize(
    ("name", "original", "format", "layers"),
    [
        ("GPT2LMHeadModel", True, "qlayers", 4),
        ("GraniteMoeForCausalLM", True, "qlayers", 5),
        ("AriaTextForCausalLM", True, "qlayers", 8),
        ("Qwen3MoeForCausalLM", False, "compressed-tensors", 5),  # Its experts are then stacked.
        ("PhimoeForCausalLM", True, "compressed-tensors", 5),  # Its router has another name in the model.
        ("NemotronHForCausalLM", True, "compressed-tensors", 15),  # So have all its layers.
    ],
)
def test_both_libraries_read_the_output_alike(qlayers, torch_cpu, tmp_path, name, original, format, layers):
    ql, floats, out = torch_cpu.ql, architectures.build(name), tmp_path / "out"
    floats.save_pretrained(tmp_path / "float", save_original_format=original)
    assert qlayers.report("quantize", tmp_path / "float", "--scheme=wint8", "-o", out)["format"] == format
    ours, theirs = ql.from_pretrained(out), type(floats).from_pretrained(out)
    assert sum(isinstance(module, ql.Linear | ql.FusedMoE) for module in ours.modules()) == layers
    expected, got = architectures.logits(floats), architectures.logits(ours)
    assert (got - expected).norm() < 0.02 * expected.norm()
    torch.testing.assert_close(architectures.logits(theirs), got, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("MixtralForCausalLM", "--override=w2=wfp8"),
        ("JambaForCausalLM", "--override=experts=wfp8"),
        ("DeepseekV3ForCausalLM", "--override=shared_experts=wfp8"),
        ("NemotronHForCausalLM", "--override=experts=wfp8"),
        ("NemotronHForCausalLM", "--skip=experts"),
        ("NemotronHForCausalLM", "--scheme=w8a8"),
        ("Llama4ForCausalLM", "--skip=experts"),
    ],
)
def test_transformers_is_not_left_to_make_up_experts(qlayers, torch_cpu, tmp_path, name, flag):
    (floats := architectures.build(name)).save_pretrained(tmp_path / "float")
    qlayers("quantize", tmp_path / "float", "--scheme=wint8", flag, "-o", out := tmp_path / "out")
    ours, theirs = torch_cpu.ql.from_pretrained(out), type(floats).from_pretrained(out)
    torch.testing.assert_close(architectures.logits(theirs), architectures.logits(ours), rtol=1e-4, atol=1e-4)


def test_experts_of_one_scheme_need_no_format_of_ours(qlayers, torch_cpu, tmp_path):
    (floats := architectures.build("MixtralForCausalLM")).save_pretrained(tmp_path / "float")
    flags = "--scheme=wint8", "--override=experts=wint4,group_size=32", "-o", (out := tmp_path / "out")
    assert qlayers.report("quantize", tmp_path / "float", *flags)["format"] == "compressed-tensors"
    ours, theirs = torch_cpu.ql.from_pretrained(out), type(floats).from_pretrained(out)
    torch.testing.assert_close(architectures.logits(theirs), architectures.logits(ours), rtol=1e-4, atol=1e-4)


def test_a_linear_that_is_named_like_an_embedding(qlayers, tmp_path):
    floats = saved_model("AlbertForMaskedLM", tmp_path / "float", **SIZES, embedding_size=32)
    qlayers("quantize", tmp_path / "float", "--scheme=wint8", "-o", tmp_path / "out")
    assert not any(type(floats).from_pretrained(tmp_path / "out", output_loading_info=True)[1].values())


def test_skipped_stacks_keep_their_names(qlayers, torch_cpu, tmp_path):
    floats, out = architectures.build("GraniteMoeForCausalLM"), tmp_path / "out"
    floats.save_pretrained(tmp_path / "float")
    qlayers("quantize", tmp_path / "float", "--scheme=wint8", "--skip=block_sparse_moe", "-o", out)
    assert "model.layers.0.block_sparse_moe.input_linear.weight" in read(out / "model.safetensors")
    assert not any(type(floats).from_pretrained(out, output_loading_info=True)[1].values())


def test_the_format_can_be_insisted_on(qlayers, torch_cpu, tmp_path):
    architectures.build("Llama4ForCausalLM").save_pretrained(tmp_path / "float")
    command, logits = ("quantize", tmp_path / "float", "--scheme=wint8"), []
    for format in "compressed-tensors", "qlayers":
        assert qlayers.report(*command, f"--format={format}", "-o", tmp_path / format)["format"] == format
        logits.append(architectures.logits(torch_cpu.ql.from_pretrained(tmp_path / format)))
    assert torch.equal(*logits)
    flags = "--override=o_proj=nvfp4", "--format=compressed-tensors", "-o", tmp_path / "out"
    assert "cannot hold model.layers.0.self_attn.o_proj" in qlayers.error(*command, *flags)


@pytest.mark.parametrize("kind", TAKES_ONE_BY_ONE)
def test_transformers_takes_these_experts_one_by_one(kind):
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    rules = get_checkpoint_conversion_mapping(kind) or get_checkpoint_conversion_mapping(f"{kind}_text")
    assert any("experts.*.up_proj.weight" in pattern for rule in rules for pattern in rule.source_patterns)
