"""Models of every kind are quantized whole, compute as they did, and come back from their files."""

import copy
import re

import pytest

from tests.integrations.architectures import ARCHITECTURES, build, logits
from tests.integrations.tiny_transformers import assert_near, contents, torch, transformers

NO_LINEAR = re.compile("conv|patch_embed|A_log|in_proj_weight")
QUICK = "GPT2LMHeadModel", "Llama4ForCausalLM", "JetMoeForCausalLM", "MambaForCausalLM"
NAMES = [pytest.param(name, marks=[pytest.mark.full] * (name not in QUICK)) for name in ARCHITECTURES]
SCHEMES = ["wint4", pytest.param("nvfp4", marks=pytest.mark.full)]  # Only our own format holds the second.


@pytest.fixture
def ql(torch_cpu):
    return torch_cpu.ql


def assert_little_stays_float(model, warnings, heads=()):
    """Besides embeddings, only convolutions and the like may, and then the user is told of a large share."""
    exempt = [*heads, *(module for module in model.modules() if "Embed" in type(module).__name__)]
    known = {id(parameter) for module in exempt for parameter in module.parameters(recurse=False)}
    floats = {
        name: parameter.numel() / model.num_parameters()
        for name, parameter in model.named_parameters()
        if type(parameter) is torch.nn.Parameter and parameter.ndim > 1 and id(parameter) not in known
    }
    assert not [name for name, share in floats.items() if share > 0.01 and not NO_LINEAR.search(name)]
    reasons = [str(warning.message) for warning in warnings if "stays float" in str(warning.message)]
    assert all("it is in no linear layer" in reason for reason in reasons)
    assert reasons or sum(floats.values()) < 0.05


def assert_identical(model, expected):
    ours, theirs = contents(model), contents(expected)
    assert type(model) is type(expected) and ours.keys() == theirs.keys()
    assert not [name for name in ours if ours[name] != theirs[name]]
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", NAMES)
def test_it_is_quantized_saved_and_loaded(ql, tmp_path, recwarn, name, scheme):
    floats = build(name, scheme)
    model = ql.quantize_model(copy.deepcopy(floats), scheme)
    assert_near(logits(model), logits(floats))
    assert model.num_parameters() == floats.num_parameters()
    assert_little_stays_float(model, recwarn)

    model.save_pretrained(tmp_path)
    assert_identical(ql.from_pretrained(tmp_path), model)
    if transformers.AutoConfig.from_pretrained(tmp_path).quantization_config["quant_method"] == "qlayers":
        assert_identical(type(model).from_pretrained(tmp_path), model)
    else:  # on the layers of compressed-tensors
        assert_near(logits(type(model).from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("name", NAMES)
def test_transformers_reads_what_is_saved(ql, tmp_path, name):
    """In a scheme that compressed-tensors holds at these sizes, and that transformers can always build."""
    model = ql.quantize_model(build(name), "wfp8")
    model.save_pretrained(tmp_path)
    assert_near(logits(type(model).from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("name", NAMES)
def test_it_is_quantized_as_it_loads(ql, tmp_path, recwarn, name):
    (floats := build(name, "wint4")).save_pretrained(tmp_path)
    model = ql.from_pretrained(tmp_path, "wint4")
    assert_near(logits(model), logits(floats))
    heads = filter(None, [model.get_output_embeddings(), *model.children()])
    assert_little_stays_float(model, recwarn, heads)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("distilbert/distilgpt2", "The quick brown fox jumps over the"),
        ("google-t5/t5-small", "translate English to German: The house is small."),
    ],
)
def test_real_models(ql, tmp_path, recwarn, name, prompt):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    floats, model = ql.from_pretrained(name), ql.from_pretrained(name, "wint8")
    assert model.num_parameters() == floats.num_parameters()
    assert_little_stays_float(model, recwarn)
    model.save_pretrained(tmp_path)
    texts = [
        m.generate(**tokens, max_new_tokens=4).tolist() for m in (floats, model, ql.from_pretrained(tmp_path))
    ]
    assert texts[0] == texts[1] == texts[2]


def test_transformers_finds_the_float_experts_of_llama4(torch_cpu, tmp_path):
    model = torch_cpu.ql.quantize_model(build("Llama4ForCausalLM"), "wint8", ["lm_head", "experts"])
    model.save_pretrained(tmp_path)
    assert_near(logits(type(model).from_pretrained(tmp_path)), logits(model))
