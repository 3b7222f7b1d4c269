"""`ql.from_pretrained` on transformers' models."""

import json
import re

import pytest
import safetensors
from safetensors.numpy import load_file, save_file

from qlayers import cli
from tests.integrations.architectures import small
from tests.integrations.tiny_transformers import (
    TOKENS,
    Auto,
    assert_same,
    contents,
    saved,
    tiny,
    torch,
    transformers,
)


@pytest.fixture
def ql(torch_cpu):
    return torch_cpu.ql


@pytest.mark.parametrize("config", ["wint4", "nvfp4"], ids=["compressed-tensors", "qlayers"])
def test_it_quantizes_and_reads_back(ql, tmp_path, config):
    floats = tiny()
    floats.generation_config.update(do_sample=True, temperature=0.3)
    floats.save_pretrained(tmp_path / "float")
    model = ql.from_pretrained(tmp_path / "float", config, skip="down_proj")
    assert_same(model, ql.quantize_model(floats, config, ["down_proj", "lm_head"]))
    model.save_pretrained(tmp_path / "quantized")
    again = ql.from_pretrained(tmp_path / "quantized")
    assert_same(again, model)
    assert type(again) is type(floats) and not again.training
    assert again.generation_config.temperature == 0.3


def test_the_dtype_is_the_saved_one_unless_given(ql, tmp_path):
    ql.quantize_model(tiny().bfloat16(), "wint8").save_pretrained(tmp_path)
    assert ql.from_pretrained(tmp_path).dtype == torch.bfloat16
    for dtype in ("float16", torch.float16):
        assert {p.dtype for p in ql.from_pretrained(tmp_path, dtype=dtype).parameters()} == {torch.float16}


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


@pytest.mark.parametrize("names", [None, ["LLaMAForCausalLM"]])
def test_an_old_config(ql, tmp_path, names):
    ql.save_checkpoint(model := ql.quantize_model(tiny(), "wint8"), tmp_path)
    edit_config(tmp_path, architectures=names, num_beams=3)
    assert_same(again := ql.from_pretrained(tmp_path, use_safetensors=True), model)
    assert again.generation_config.num_beams == 3
    edit_config(tmp_path, architectures=["LlamaForRewards"])
    with pytest.raises(ValueError, match="give a model_class"):
        ql.from_pretrained(tmp_path)


def test_floats_that_only_transformers_reads(ql, tmp_path):
    (floats := tiny()).config.save_pretrained(tmp_path)
    edit_config(tmp_path, dtype=None)
    torch.save(floats.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same(ql.from_pretrained(tmp_path, "wint8"), ql.quantize_model(floats, "wint8", "lm_head"))


def test_either_way_it_takes_a_method_and_casts(ql, tmp_path):
    floats = saved(tmp_path / "float", "mixtral", num_key_value_heads=4, num_local_experts=2)
    (model := ql.from_pretrained(floats, "wint8", method="framework")).save_pretrained(tmp_path)
    for one in model, ql.from_pretrained(tmp_path, method="framework"):
        block = one.half().model.layers[0]
        assert block.self_attn.q_proj.method.name == block.mlp.experts.method.name == "framework"


def test_another_class(ql, tmp_path):
    model = ql.from_pretrained(saved(tmp_path), "wint8", model_class=transformers.AutoModel)
    assert type(model) is transformers.LlamaModel and isinstance(model.layers[0].mlp.up_proj, ql.Linear)


def test_without_a_config_floats_stay_float(ql, tmp_path):
    assert_same(ql.from_pretrained(saved(tmp_path)), Auto.from_pretrained(tmp_path))


def test_refusals(ql, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        ql.from_pretrained(tmp_path)
    ql.quantize_model(tiny(), "wint8").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="already quantized"):
        ql.from_pretrained(tmp_path, "wint4")
    with pytest.raises(ValueError, match="already quantized"):
        ql.from_pretrained(tmp_path, skip="q_proj")
    with pytest.raises(TypeError, match="second argument"):
        ql.from_pretrained(tmp_path, quantization_config=ql.QLayersConfig("wint4"))


def test_quantized_tensors_beside_a_float_config(ql, tmp_path):
    """A save that is killed leaves them so. transformers would put random weights in their place."""
    before = (saved(tmp_path) / "config.json").read_text()
    (model := ql.from_pretrained(tmp_path, "wint4")).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(before)
    with pytest.warns(UserWarning, match="is not the one saved"):
        assert_same(ql.from_pretrained(tmp_path), model)
    with pytest.raises(ValueError, match="already quantized"):
        ql.from_pretrained(tmp_path, "wint8")
    save_file(load_file(tmp_path / "model.safetensors"), tmp_path / "model.safetensors")  # with no record
    with pytest.raises(ValueError, match="no quantization_config says how"):
        ql.from_pretrained(tmp_path)


def test_there_is_no_loading_info(ql, tmp_path):
    with pytest.raises(TypeError, match="takes no output_loading_info"):
        ql.from_pretrained(saved(tmp_path), "wint8", output_loading_info=True)


def smallest(name):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(kind.config_class(**small(kind.config_class(), {}))).eval()


@pytest.mark.parametrize("way", ["loaded", "quantized", "by hand"])
def test_a_model_that_is_built_around_it_leaves_its_values(ql, tmp_path, way):
    model = Auto.from_pretrained(saved(tmp_path / "float"))
    if way == "by hand":
        model.lm_head = ql.Linear.from_float(model.lm_head, "wint8")
    else:
        ql.quantize_model(model, "wint8").save_pretrained(tmp_path)
        model = ql.from_pretrained(tmp_path) if way == "loaded" else model
    before, outer = contents(model), transformers.LlamaPreTrainedModel(model.config)
    outer.body = model
    outer.post_init()
    assert contents(model) == before


@pytest.mark.filterwarnings("ignore:.*stays float")
@pytest.mark.parametrize(
    "name",
    [
        "MarianMTModel",  # Its files lack the positions.
        "FalconH1ForCausalLM",  # The whole model computes a layer's buffer.
        "IdeficsForVisionText2Text",  # A module's config is a dict.
        "DiffusionGemmaForBlockDiffusion",  # Its experts are tied.
    ],
)
def test_unusual_models_come_back(ql, tmp_path, name):
    smallest(name).save_pretrained(tmp_path / "float")
    (model := ql.from_pretrained(tmp_path / "float", "wint8")).save_pretrained(tmp_path / "a")
    assert cli.main(["quantize", str(tmp_path / "float"), "--scheme=wint8", "-o", str(tmp_path / "b")]) == 0
    assert contents(ql.from_pretrained(tmp_path / "a")) == contents(model)
    if name.startswith(("Marian", "Falcon")):
        again = ql.from_pretrained(tmp_path / "b")
        computed = dict(again.named_buffers()) | {
            n: p for n, p in again.named_parameters() if "positions" in n
        }
        expected = dict(model.named_buffers()) | model.state_dict()
        assert len(computed) > 1 and all(torch.equal(tensor, expected[n]) for n, tensor in computed.items())


@pytest.mark.parametrize("name", ["FuyuForCausalLM", "ErgoForCausalLM"])
@pytest.mark.parametrize("flags", [[], ["--override", "layers.0=wint8", "--skip", "re:.*(o_proj|wo|dense)"]])
def test_transformers_finds_the_layers_that_it_renames(ql, tmp_path, name, flags):
    smallest(name).save_pretrained(tmp_path / "float")
    assert (
        cli.main(["quantize", str(tmp_path / "float"), "--scheme=wfp8", "-o", str(tmp_path / "a"), *flags])
        == 0
    )
    plain, report = getattr(transformers, name).from_pretrained(tmp_path / "a", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(plain(TOKENS).logits, ql.from_pretrained(tmp_path / "a")(TOKENS).logits)


def test_a_state_dict_with_layers_that_0_1_left_float(ql):
    old = ql.quantize_model(tiny("gpt2", tie_word_embeddings=False), "wint4", "transformer")
    state, model = old.state_dict(), tiny("gpt2", tie_word_embeddings=False)
    with pytest.raises(RuntimeError, match="name the layer in `skip`"):
        ql.quantize_model(tiny("gpt2"), "wint4").load_state_dict(state)
    quantized = [re.escape(key.rpartition(".")[0]) for key in state if key.endswith("weight_format")]
    ql.quantize_model(model, "wint4", skip=f"re:(?!({'|'.join(quantized)})$).*").load_state_dict(state)
    assert quantized
    assert_same(model, old)


def test_a_random_tensor_that_is_never_saved_is_not_made_up(ql, tmp_path):
    ql.quantize_model(model := tiny(), "wint8").save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    del tensors[name := "model.embed_tokens.weight"]
    save_file(tensors, file)
    model._keys_to_ignore_on_save = [name]
    with pytest.raises(ValueError, match=f"{name} is missing"):
        ql.load_checkpoint(model, tmp_path)


def test_gpt_oss_as_a_part_of_another_model(ql, tmp_path):
    text = small(transformers.GptOssConfig(), {"model_type": "gpt_oss", "layer_types": ["full_attention"]})
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.InternVLConfig(text_config=text, vision_config=vision, image_token_id=127)
    transformers.InternVLForConditionalGeneration(config).save_pretrained(tmp_path / "float")
    assert cli.main(["quantize", str(tmp_path / "float"), "--scheme=wint8", "-o", str(tmp_path / "a")]) == 0
    models = ql.from_pretrained(tmp_path / "a"), ql.from_pretrained(tmp_path / "float", "wint8")
    found, expected = (contents(model.model.language_model.layers[0].mlp.experts) for model in models)
    assert found == expected


def test_gpt_oss_s_fused_experts_one_by_one_are_ambiguous(ql, tmp_path):
    smallest("GptOssForCausalLM").save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    for name in ("gate_up_proj", "down_proj"):
        for expert, matrix in enumerate(tensors.pop(f"model.layers.0.mlp.experts.{name}")):
            tensors[f"model.layers.0.mlp.experts.{expert}.{name}.weight"] = matrix.T.copy()
    save_file(tensors, file)
    with pytest.raises(ValueError, match="in halves or in turns"):
        ql.load_checkpoint(ql.quantize_model(smallest("GptOssForCausalLM"), "wint8"), tmp_path)


def test_our_files_load_as_a_state_dict_as_trainer_resumes(ql, tmp_path):
    ql.quantize_model(trained := tiny(), "mxfp8").save_pretrained(tmp_path)
    model = ql.quantize_model(tiny(initializer_range=0.1), "mxfp8")
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), strict=False)
    assert_same(model, trained)
