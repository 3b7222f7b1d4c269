"""`save_pretrained` writes the formats of `save_checkpoint`, and `from_pretrained` reads them."""

import json
import os
import shutil
import warnings

import pytest
from safetensors import safe_open

from qlayers import cli
from tests.checkpoints.test_overwriting import before_each_step
from tests.checks import run_python
from tests.integrations.tiny_transformers import (
    SIZES,
    TOKENS,
    Auto,
    assert_same,
    hollow,
    quantized_paths,
    saved,
    tiny,
    torch,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("error:.*is not the one saved with")
FORMATS = {"wint4": "compressed-tensors", "nvfp4": "qlayers"}
WHOLE, SHARDED = "1GB", "60KB"


@pytest.fixture
def ql(torch_cpu):
    return torch_cpu.ql


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def file_contents(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        return file.metadata(), {name: (t.dtype, t.tolist()) for name, t in tensors.items()}


@pytest.mark.parametrize("scheme", FORMATS)
def test_the_files_are_those_of_save_checkpoint(ql, tmp_path, scheme):
    folder = saved(tmp_path / "float", tie_word_embeddings=True)
    model = Auto.from_pretrained(folder, quantization_config=ql.QLayersConfig(scheme), dtype=torch.bfloat16)
    request = model.config.quantization_config
    model.save_pretrained(tmp_path / "a")
    ql.save_checkpoint(model, tmp_path / "b")
    assert config_of(tmp_path / "a")["quantization_config"]["quant_method"] == FORMATS[scheme]
    assert config_of(tmp_path / "a") == config_of(tmp_path / "b")
    assert file_contents(tmp_path / "a") == file_contents(tmp_path / "b")
    assert (tmp_path / "a" / "generation_config.json").is_file()
    assert model.config.quantization_config is request and not hasattr(model.config, "qlayers")


@pytest.mark.parametrize("size", [WHOLE, SHARDED])
@pytest.mark.parametrize(("kind", "settings"), [("llama", {"tie_word_embeddings": True}), ("gpt_neox", {})])
def test_our_format_comes_back(ql, tmp_path, kind, settings, size):
    model = Auto.from_pretrained(saved(tmp_path / "float", kind, **settings))
    ql.quantize_model(model, "nvfp4", overrides={"mlp": ql.get_config("wint8", symmetric=False)})
    model.save_pretrained(folder := tmp_path / "ours", max_shard_size=size)
    assert (folder / "model.safetensors").exists() == (size == WHOLE)
    assert_same(ql.load_checkpoint(hollow(folder), folder), model)
    loaded, report = Auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same(loaded, model)
    loaded.save_pretrained(folder, max_shard_size=size)  # over the files that it came from
    assert_same(loaded, model)
    assert_same(Auto.from_pretrained(folder), model)


@pytest.mark.parametrize(("part", "size"), [("", WHOLE), ("model.layers.1", SHARDED)])
def test_plain_transformers_reads_a_model_quantized_in_place(ql, tmp_path, part, size):
    pytest.importorskip("compressed_tensors")
    model, reference = tiny(), tiny()
    ql.quantize_model(model.get_submodule(part), "wint8")
    model.save_pretrained(tmp_path, max_shard_size=size)
    assert_same(ql.load_checkpoint(hollow(tmp_path), tmp_path), model)
    for path in quantized_paths(ql, model):
        reference.get_submodule(path).weight.data = model.get_submodule(path).dequantized_weight()
    with torch.no_grad():
        assert torch.equal(Auto.from_pretrained(tmp_path)(TOKENS).logits, reference(TOKENS).logits)


@pytest.mark.parametrize("scheme", FORMATS)
def test_paddle_reads_the_shards(ql, paddle_cpu, tmp_path, scheme):
    def twin(module):
        paddle = paddle_cpu.lib
        if isinstance(module, ql.Linear):
            return paddle.nn.Linear(module.in_features, module.out_features, bias_attr=False)
        layer = paddle.nn.Layer()
        for name, parameter in module.named_parameters(recurse=False):
            layer.add_parameter(name, layer.create_parameter(list(parameter.shape)))
        for name, child in module.named_children():
            layer.add_sublayer(name, twin(child))
        return layer

    model = ql.quantize_model(tiny(num_hidden_layers=1), scheme)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    layers = dict(paddle_cpu.ql.load_checkpoint(twin(model), tmp_path).named_sublayers())
    paths = quantized_paths(ql, model)
    assert len(paths) == 8
    for path in paths:
        theirs = layers[path].dequantized_weight().numpy().T
        assert (theirs == model.get_submodule(path).dequantized_weight().numpy()).all()


def test_a_save_leaves_nothing_of_the_one_before(ql, tmp_path):
    saved(tmp_path)
    model = ql.quantize_model(tiny(), "nvfp4")
    for size in (SHARDED, WHOLE):
        model.model.norm.weight.data += 1
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert (tmp_path / "model.safetensors.index.json").exists() == (size == SHARDED)
        assert_same(Auto.from_pretrained(tmp_path), model)


def test_refusals(ql, tmp_path):
    model = ql.quantize_model(tiny(), "nvfp4")
    for option in ({"variant": "small"}, {"state_dict": model.state_dict()}):
        with pytest.raises(ValueError, match=f"takes no {next(iter(option))}"):
            model.save_pretrained(tmp_path, **option)
    assert not list(tmp_path.iterdir())

    model.save_pretrained(tmp_path, max_shard_size=SHARDED)
    with pytest.raises(ValueError, match="load it with the class that saved it"):
        transformers.AutoModel.from_pretrained(tmp_path)
    config = config_of(tmp_path)
    config["qlayers"]["format_version"] = 99
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="a newer qlayers"):
        Auto.from_pretrained(tmp_path)

    model.save_pretrained(tmp_path)
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "model.other.safetensors")
    with pytest.raises(ValueError, match=r"cannot load model\.other"):
        Auto.from_pretrained(tmp_path, variant="other")


def test_any_layer_is_enough_to_mend_save_pretrained(ql, tmp_path):
    """In a process that has never seen `QLayersConfig`."""
    model = tiny()
    model.lm_head = ql.Linear.from_float(model.lm_head, "wint8")
    torch.save(model, file := tmp_path / "model.pt")
    run_python(
        f"import torch; torch.load({str(file)!r}, weights_only=False).save_pretrained({str(tmp_path)!r})"
    )
    assert_same(ql.load_checkpoint(hollow(tmp_path), tmp_path), model)


def test_transformers_alone_does_not_take_our_codes_for_floats(ql, tmp_path):
    ragged = ql.get_config("wint8", group_size=128)
    cases = {"llama": "mxfp8", "gpt2": ragged, "mixtral": "wfp8", "qwen3_moe": "w8a8", "gpt_oss": "wint8"}
    for kind, config in cases.items():
        ql.quantize_model(tiny(kind), config).save_pretrained(tmp_path / kind)
        assert config_of(tmp_path / kind)["quantization_config"]["quant_method"] == "qlayers"
    code = f"""
import pathlib, pytest, transformers
for folder in pathlib.Path({str(tmp_path)!r}).iterdir():
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)
"""
    run_python(code, blocked=["qlayers"])


@pytest.mark.parametrize("kind", ["gpt_neox", "llava"])
def test_the_command_s_output_under_names_that_transformers_changes(torch_cpu, tmp_path, kind):
    ql, auto, settings = torch_cpu.ql, Auto, {}
    if kind == "llava":
        auto = transformers.AutoModelForImageTextToText
        vision = {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14, **SIZES}
        settings = {"text_config": {"model_type": "llama", **SIZES}, "vision_config": vision}
    source, output = saved(tmp_path / "float", kind, auto, **settings), tmp_path / "nvfp4"
    assert cli.main(["quantize", str(source), "--scheme=nvfp4", "-o", str(output)]) == 0
    expected = auto.from_pretrained(source, quantization_config=ql.QLayersConfig("nvfp4"))
    assert quantized_paths(ql, expected)
    assert_same(auto.from_pretrained(output), expected)


def test_old_shards_with_other_names(ql, tmp_path):
    model = ql.quantize_model(tiny(), "nvfp4")
    model.save_pretrained(tmp_path, max_shard_size=SHARDED)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("-of-0", "-of-00"))
    for shard in list(tmp_path.glob("*.safetensors")):
        shard.rename(tmp_path / shard.name.replace("-of-0", "-of-00"))
    model.model.norm.weight.data += 1
    model.save_pretrained(tmp_path)
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]
    assert_same(Auto.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("sizes", [(WHOLE, "200KB"), ("200KB", "200KB"), ("200KB", WHOLE)], ids=str)
def test_a_process_that_dies_at_any_step(ql, tmp_path, monkeypatch, sizes):
    def version(folder):
        """Every float of a version is marked with its number."""
        with warnings.catch_warnings(action="ignore"):  # The config may still be the old one.
            loaded = ql.load_checkpoint(hollow(folder), folder)
        return {
            p.flatten()[0].item()
            for name, p in loaded.named_parameters()
            if "norm" in name or "embed" in name
        }

    def save(number):
        for name, parameter in model.named_parameters():
            if "norm" in name or "embed" in name:
                parameter.data[0] = number
        model.save_pretrained(folder, max_shard_size=sizes[number])

    model, folder, moments = ql.quantize_model(tiny(), "wint8"), tmp_path / "model", []
    save(0)
    names = sorted(os.listdir(folder))
    with monkeypatch.context() as patch:
        before_each_step(patch, lambda: moments.append(shutil.copytree(folder, tmp_path / str(len(moments)))))
        save(1)
    versions = [version(moment) for moment in moments]
    assert versions == [{0}] * versions.count({0}) + [{1}] * versions.count({1})
    assert (versions[0], versions[-1]) == ({0}, {1})
    assert (sorted(os.listdir(folder)) == names) == (sizes[0] == sizes[1])


def test_shards_of_two_saves_are_told_apart(ql, tmp_path):
    model = ql.quantize_model(tiny(), "wint8")
    for name in "ab":
        model.model.norm.weight.data += 1
        model.save_pretrained(tmp_path / name, max_shard_size=SHARDED)
    shutil.copy(next((tmp_path / "b").glob("model-00002-*")), tmp_path / "a")
    with pytest.raises(ValueError, match="come from different saves"):
        ql.load_checkpoint(hollow(tmp_path / "a"), tmp_path / "a")
