"""Hugging Face's separate projections into PaddleFormers' fused ones, and back."""

import json
import subprocess
import sys

import numpy as np
import paddle
import paddleformers.transformers
import pytest
from safetensors.numpy import load_file

import qlayers.paddle as ql
from qlayers import cli
from tests.serving import models
from tests.serving.formers.conftest import logits, quantized, stock, write
from tests.serving.models import error
from tests.serving.offline import scratch

EXACT = 1e-4  # Weight-only formats give the float model's result with the same rounded weights.
ADVICE = r"use qlayers\.paddle\.from_pretrained"
pytestmark = pytest.mark.filterwarnings("error::UserWarning:qlayers", "error::UserWarning:tests")


def same_state(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(
        ours[n].numpy().tobytes() == theirs[n].numpy().tobytes() for n in ours
    )


@pytest.mark.parametrize(
    "kind", ["llama", "ernie_dense", "qwen2", "qwen3moe", "ernie", "glm", "deepseek", "gptoss"]
)
def test_floats_load_as_paddleformers_loads_them(kind):
    folder = write(kind)
    assert same_state(ql.from_pretrained(folder), stock(kind, folder))
    ql.load_checkpoint(model := stock(kind, write(kind, models.tensors(kind, seed=1))), folder)
    assert same_state(model, stock(kind, folder))
    ql.save_checkpoint(model, saved := scratch())
    written, expected = load_file(saved / "model.safetensors"), models.tensors(kind)
    assert written.keys() == expected.keys() and all(np.array_equal(written[n], expected[n]) for n in written)


@pytest.mark.parametrize(
    ("kind", "convert", "options", "stacked"),
    [
        ("qwen2", models.as_gptq, models.GPTQ, False),
        ("ernie_dense", models.as_awq, models.AWQ, False),
        ("qwen3moe", models.as_modelopt, models.MODELOPT, False),  # Each part has an outer scale of its own.
        ("qwen3moe", models.as_awq, models.AWQ, True),
        ("deepseek", models.as_awq, models.AWQ, True),
        ("gptoss", models.as_mxfp4, models.MXFP4, True),
        ("qwen2", models.as_fp8, models.FP8, False),  # Heads of 64 cut its blocks.
    ],
)
def test_quantized_parts_keep_their_values(kind, convert, options, stacked):
    stored, rounded = convert(models.tensors(kind))
    folder = write(kind, stored, quantization_config=options, fd_fallback=stacked)
    model, floats = ql.from_pretrained(folder), stock(kind, write(kind, rounded))
    weights = floats.state_dict()
    for path, layer in quantized(model).items():
        if isinstance(layer, ql.Linear):
            np.testing.assert_allclose(layer.dequantized_weight(), weights[f"{path}.weight"], rtol=1e-6)
    assert error(logits(model), logits(floats)) < (0.1 if options is models.FP8 else EXACT)
    assert any(isinstance(layer, ql.FusedMoE) for layer in quantized(model).values()) == stacked

    # Into a float model, once more into the quantized one, and through our own files.
    other = stock(kind, write(kind, fd_fallback=stacked and kind != "deepseek"))
    for _ in range(2):
        ql.load_checkpoint(other, folder)
        assert error(logits(other), logits(model)) < EXACT
    model.save_pretrained(saved := scratch())
    assert np.array_equal(logits(ql.from_pretrained(saved)), logits(model))


@pytest.mark.parametrize("scheme", ["wint4", "tensor_wise_fp8"])
def test_what_qlayers_quantize_writes(scheme):
    source, folder = write("qwen2", tie_word_embeddings=False), scratch()
    assert cli.main(["quantize", str(source), "-o", str(folder), "--scheme", scheme]) == 0
    model = ql.from_pretrained(folder)
    assert len(quantized(model)) == 8
    assert 0 < error(logits(model), logits(stock("qwen2", source))) < (0.4 if scheme == "wint4" else 0.15)


@pytest.mark.parametrize("convert", [lambda arrays: (arrays, arrays), models.as_awq])
def test_parts_that_are_stored_end_to_end(convert):
    arrays = models.tensors("ernie_dense", fused=True)
    stored, _ = convert(arrays)
    options = {} if stored is arrays else {"quantization_config": models.AWQ}
    expected = stock("ernie_dense", write("ernie_dense", convert(models.tensors("ernie_dense"))[1]))
    assert (
        error(logits(ql.from_pretrained(write("ernie_dense", stored, **options))), logits(expected)) < EXACT
    )


@pytest.mark.parametrize(
    ("kind", "scheme", "options"),
    [
        ("llama", "wint8", {"tie_word_embeddings": True}),
        ("qwen2", "wint4", {}),
        ("qwen2", "w8a8", {}),
        ("qwen2", "block_wise_fp8", {}),  # Its blocks lie across q, k and v.
        ("ernie_dense", "tensor_wise_fp8", {}),
        ("qwen3moe", "nvfp4", {"fd_fallback": True}),
        ("deepseek", "mxfp4", {}),
        ("gptoss", "wint8", {}),
    ],
)
def test_save_pretrained_round_trips(kind, scheme, options):
    arrays = models.tensors(kind)
    if options.get("tie_word_embeddings"):
        del arrays["lm_head.weight"]
    folder, saved = write(kind, arrays, **options), scratch()
    model = ql.quantize_model(stock(kind, folder), scheme)
    assert same_state(ql.from_pretrained(folder, scheme), model)
    model.save_pretrained(saved)
    again = ql.from_pretrained(saved)
    assert quantized(again).keys() == quantized(model).keys()
    assert np.array_equal(logits(again), logits(model))
    with pytest.raises(AttributeError, match=ADVICE):
        stock(kind, saved)


@pytest.mark.parametrize("options", [{}, {"dtype": "float32", "load_checkpoint_format": "naive"}])
@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForCausalLM"])
def test_no_stock_loader_takes_codes_for_floats(auto, options):
    ql.from_pretrained(write("llama"), "w8a8").save_pretrained(saved := scratch())
    with pytest.raises(AttributeError, match=ADVICE):
        getattr(paddleformers.transformers, auto).from_pretrained(str(saved), **options)


def test_a_layer_that_was_put_in_by_hand():
    """In a process of its own, where no function of qlayers has seen a model."""
    code = f"""
from tests.serving.formers.conftest import logits, stock, write
import qlayers.paddle as ql
mlp = (model := stock("llama", write("llama"))).model.layers[0].mlp
mlp.down_proj = ql.Linear.from_float(mlp.down_proj, "wint8")
model.save_pretrained({(saved := str(scratch()))!r})
assert (logits(ql.from_pretrained({saved!r})) == logits(model)).all()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_generation_config_goes_along():
    model = ql.from_pretrained(write("deepseek"), "wint8")
    model.generation_config.top_k = 7
    model.save_pretrained(saved := scratch())
    assert ql.from_pretrained(saved).generation_config.top_k == 7


def test_a_float_model_is_saved_as_before():
    ql.quantize_model(paddle.nn.Sequential(paddle.nn.Linear(64, 8)), "wint8")
    (model := stock("qwen2", write("qwen2"))).save_pretrained(str(saved := scratch()))
    assert "qlayers" not in json.loads((saved / "config.json").read_text())
    assert same_state(ql.from_pretrained(saved), model)


def test_files_with_the_tensors_as_they_are_held(monkeypatch):
    """As earlier releases saved them."""
    model = ql.quantize_model(stock("ernie", write("ernie")), "wint8")
    with monkeypatch.context() as patch:
        patch.setattr(type(ql.Linear._models), "file_names", lambda *_: None)
        ql.save_checkpoint(model, saved := scratch())
    assert same_state(ql.from_pretrained(saved), model)


def test_faults_are_named():
    stored, _ = models.as_awq(models.tensors("qwen2"), lambda name: "k_proj.weight" in name)
    with pytest.raises(ValueError, match=r"q_proj\.weight is float, but .*qkv_proj fuses it"):
        ql.from_pretrained(write("qwen2", stored, quantization_config=models.AWQ))
    arrays = models.tensors("qwen2")
    del arrays[lost := "model.layers.1.self_attn.v_proj.bias"]
    with pytest.raises(ValueError, match=f"{lost} is missing"):
        ql.from_pretrained(write("qwen2", arrays))
    with pytest.raises(ValueError, match=r"bias has no place in the model"):
        ql.from_pretrained(write("ernie_dense", models.tensors("qwen2")))
    with pytest.raises(TypeError, match="no option 'dtpye'"):
        ql.from_pretrained(write("qwen2"), dtpye="float32")


def test_save_pretrained_keeps_a_float_model_and_writes_shards():
    model, saved = ql.from_pretrained(folder := write("llama"), "wint8"), scratch()
    with pytest.raises(FileExistsError, match="holds a float model"):
        model.save_pretrained(folder)
    model.save_pretrained(saved, max_shard_size="300KB")
    assert len(list(saved.glob("*.safetensors"))) > 2
    assert same_state(ql.from_pretrained(saved), ql.from_pretrained(folder, "wint8"))
