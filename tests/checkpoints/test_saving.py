"""What is saved comes back to the bit, in either framework and in every later release."""

import json

import numpy as np
import pytest

from qlayers import get_config
from tests.checkpoints.files import holder, linear, read, weight_of
from tests.checks import CONFIGS, DTYPES, ROOT
from tests.kits import random, same_bytes

pytestmark = pytest.mark.filterwarnings("error:.*(is not the one saved|has no place)")

SAVED = ROOT / "tests" / "data" / "saved"
ONLY_OURS = {"nvfp4-static", "mxfp8", "mxfp6", "nvfp4", "nvfp4-a4", "block-pow2"}


def options_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def quantized(kit, rng, config, n=13, k=256, dtype="float32"):
    return kit.layer(random(rng, (n, k), dtype), config, random(rng, n, dtype))


def assert_same_layer(kit, rng, loaded, saved, dtype="float32"):
    assert loaded.quant_config.activations == saved.quant_config.activations
    assert same_bytes(kit.state(loaded), kit.state(saved))
    x = kit.tensor(random(rng, (3, saved.in_features), dtype))
    assert same_bytes(kit.array(loaded(x)), kit.array(saved(x)))


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("k", [256, 75])
def test_every_config_comes_back_in_both_frameworks(torch_cpu, paddle_cpu, rng, tmp_path, name, k):
    config, kits = CONFIGS[name], (torch_cpu, paddle_cpu)
    floats = {dtype: (random(rng, (13, k), dtype), random(rng, 13, dtype)) for dtype in DTYPES}
    models = {
        kit: holder(kit, **{dtype + "_": kit.layer(w, config, bias) for dtype, (w, bias) in floats.items()})
        for kit in kits
    }
    ours = name in ONLY_OURS or (k == 75 and config.group_size != -1)
    for writer in kits:
        writer.ql.save_checkpoint(models[writer], tmp_path)
        assert options_in(tmp_path)["quant_method"] == ("qlayers" if ours else "compressed-tensors")
        version = json.loads((tmp_path / "config.json").read_text())["qlayers"]["format_version"]
        assert version == (2 if ours and config.element in ("int8", "e4m3") else 1)
        for kit in kits:
            fresh = holder(kit, **{dtype + "_": linear(kit, 13, k, dtype, bias=True) for dtype in DTYPES})
            kit.ql.load_checkpoint(fresh, tmp_path)
            for dtype, loaded, saved in zip(DTYPES, fresh.children(), models[kit].children(), strict=True):
                assert_same_layer(kit, rng, loaded, saved, dtype)


@pytest.mark.parametrize(("second", "method"), [("fp8", "compressed-tensors"), ("nvfp4", "qlayers")])
def test_a_mixed_model(kit, rng, tmp_path, second, method):
    def build(layers, square, plain, steps):
        model = holder(kit, **layers, square=kit.float_linear(square), plain=kit.layer(plain, None))
        model.register_buffer("steps", kit.tensor(np.array(steps)))
        model.register_buffer("mask", kit.tensor(np.arange(4) < steps))
        return model

    statics = [get_config("tensor_wise_fp8", input_scale=scale) for scale in (0.01, 0.02)]
    configs = dict(zip("abcd", ["wint4", second, *statics], strict=True))
    square, plain = random(rng, (2, 8, 8))
    model = build({name: quantized(kit, rng, config) for name, config in configs.items()}, square, plain, 3)
    kit.ql.save_checkpoint(model, str(folder := tmp_path / "new" / "folder"))
    assert options_in(folder)["quant_method"] == method

    fresh = build({name: linear(kit, 13, 256, bias=True) for name in configs}, plain, square, 0)
    assert same_bytes(kit.state(kit.ql.load_checkpoint(fresh, folder)), kit.state(model))
    assert_same_layer(kit, rng, fresh.b, model.b)


def test_float_linears_are_stored_outputs_first(cpu_kit, rng, tmp_path):
    kit, weight = cpu_kit, random(rng, (8, 64))
    kit.ql.save_checkpoint(holder(kit, a=kit.float_linear(weight), b=kit.layer(weight, None)), tmp_path)
    assert same_bytes(read(tmp_path / "model.safetensors"), {"a.weight": weight, "b.weight": weight})
    assert "quantization_config" not in (tmp_path / "config.json").read_text()


def test_tied_tensors_are_stored_once(cpu_kit, tmp_path):
    def build():
        model = holder(kit, **{name: linear(kit, 10, 128) for name in ("head", "a", "b")})
        model.embedding, model.b.weight = kit.nn.Embedding(10, 128), model.a.weight
        table = model.embedding.weight
        model.head.weight = kit.framework.parameter(table.detach().T) if kit.framework.transposed else table
        return model

    kit = cpu_kit
    model = kit.ql.quantize_model(build(), "wint8", skip="head")
    kit.ql.save_checkpoint(model, tmp_path)
    assert {name.split(".")[0] for name in read(tmp_path / "model.safetensors")} == {"embedding", "a"}
    fresh = kit.ql.load_checkpoint(build(), tmp_path)
    assert fresh.a.weight is fresh.b.weight
    assert same_bytes(kit.state(fresh), kit.state(model))


@pytest.mark.parametrize(
    "name", ["compressed-tensors-v1", "qlayers-v1", "qlayers-v1-act-order", "qlayers-v2"]
)
def test_what_earlier_releases_saved_opens(cpu_kit, name):
    """These files are never rewritten: a new format version adds folders of its own."""
    kit, expected = cpu_kit, read(SAVED / name / "expected.safetensors")
    model = holder(kit, **{path: linear(kit, *weight.shape) for path, weight in expected.items()})
    kit.ql.load_checkpoint(model, SAVED / name)
    layers = dict(model.named_children())
    assert same_bytes({path: weight_of(kit, layer) for path, layer in layers.items()}, expected)
    activations = json.loads((SAVED / name / "activations.json").read_text())
    assert {path: layer.quant_config.activations for path, layer in layers.items()} == activations


@pytest.mark.parametrize("config", ["wint8", "nvfp4"])
@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_newer_version_is_refused(torch_cpu, rng, tmp_path, config, file):
    kit, path = torch_cpu, tmp_path / file
    kit.ql.save_checkpoint(model := holder(kit, proj=quantized(kit, rng, config)), tmp_path)
    content = path.read_bytes()
    path.write_bytes(content.replace(b'version": 1', b'version": 3').replace(b'n\\": 1', b'n\\": 3'))
    with pytest.raises(ValueError, match=f"{file}: qlayers: format_version 3 .* newer qlayers"):
        kit.ql.load_checkpoint(model, tmp_path)


def test_another_shape_with_the_same_bytes_is_refused(torch_cpu, rng, tmp_path):
    kit = torch_cpu
    kit.ql.save_checkpoint(holder(kit, proj=quantized(kit, rng, "wint4", k=75)), tmp_path)
    with pytest.raises(ValueError, match="weight_shape says"):
        kit.ql.load_checkpoint(holder(kit, proj=linear(kit, 13, 76, bias=True)), tmp_path)


def test_what_cannot_be_saved(torch_cpu, tmp_path):
    kit, layer = torch_cpu, linear(torch_cpu, 8, 64)
    with pytest.raises(TypeError, match="lone linear cannot be saved"):
        kit.ql.save_checkpoint(layer, tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        kit.ql.save_checkpoint(holder(kit, proj=layer), tmp_path / "file")
    with pytest.raises(ValueError, match="weight has no memory to save"):
        kit.ql.save_checkpoint(holder(kit, proj=layer).to("meta"), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
