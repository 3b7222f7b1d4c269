"""Quantized checkpoints, served with no flag."""

import json
import subprocess
import sys

import numpy as np
import pytest

from qlayers import cli
from tests.serving import models
from tests.serving.fastdeploy.conftest import float_folder, float_logits, schemes
from tests.serving.fastdeploy.harness import load, logits
from tests.serving.models import error
from tests.serving.offline import scratch

EXACT = 1e-4  # Weight-only formats give the float model's result with the same rounded weights.


def not_experts(name):
    return models.is_projection(name) and ".experts." not in name


@pytest.mark.parametrize(
    ("kind", "convert", "options"),
    [
        ("qwen2", models.as_gptq, models.GPTQ),
        ("glm", lambda arrays: models.as_gptq(arrays, not_experts), models.GPTQ),
        ("ernie", models.as_awq, models.AWQ),
        ("deepseek", models.as_awq, models.AWQ),
        ("qwen3moe", models.as_modelopt, models.MODELOPT),
        ("gptoss", models.as_mxfp4, models.MXFP4),
    ],
)
def test_other_writers_formats(recwarn, kind, convert, options):
    stored, rounded = convert(models.tensors(kind))
    model = load(models.write(scratch(), kind, stored, quantization_config=options))
    assert schemes(model) and not [warning for warning in recwarn if "as floats" in str(warning.message)]
    for phase in ("prefill", "decode"):
        assert error(logits(model, phase=phase), float_logits(kind, rounded)) < EXACT


@pytest.mark.parametrize("name", ["checkpoint", "block_wise_fp8"])
def test_deepseek_in_fp8(ql, name):
    """The second name goes through FastDeploy's own loaders. The error is that of FP8 activations."""
    ql.register_fastdeploy(name)
    stored, rounded = models.as_fp8(models.tensors("deepseek"))
    model = load(
        models.write(scratch(), "deepseek", stored, all_experts=True, quantization_config=models.FP8)
    )
    assert isinstance(model.fd_config.quant_config, ql.BlockWiseFP8Config) == (name != "checkpoint")
    for phase in ("prefill", "decode"):
        assert error(logits(model, phase=phase), float_logits("deepseek", rounded, all_experts=True)) < 0.1


@pytest.mark.parametrize(
    ("scheme", "method", "most"),
    [
        ("wint8", "compressed-tensors", 0.03),
        ("wint4", "compressed-tensors", 0.4),
        ("w8a8", "compressed-tensors", 0.06),
        ("block_wise_fp8", "compressed-tensors", 0.15),
        ("nvfp4", "qlayers", 0.4),
        ("mxfp6", "qlayers", 0.2),
    ],
)
def test_what_qlayers_quantize_writes(scheme, method, most):
    source, folder = float_folder("glm", all_experts=True), scratch()
    assert cli.main(["quantize", str(source), "-o", str(folder), "--scheme", scheme]) == 0
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"] == method
    model = load(folder)
    assert [found.name for found in schemes(model).values()] == [scheme] * 9
    assert 0 < error(logits(model), logits(load(source))) < most
    assert np.isfinite(logits(dummy := load(folder, "--load_choices", "dummy"))).all()
    assert schemes(dummy) == schemes(model)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3moe", "ernie", "gptoss", "deepseek"])
def test_every_model_from_qlayers_quantize(kind):
    source, folder = float_folder(kind, all_experts=True), scratch()
    assert cli.main(["quantize", str(source), "-o", str(folder), "--scheme", "wint8"]) == 0
    model = load(folder)
    assert schemes(model) and 0 < error(logits(model), logits(load(source))) < 0.03


def test_what_paddleformers_saves():
    """The two libraries cannot share a process here."""
    code = f"""
from tests.serving.formers.conftest import write
import qlayers.paddle as ql
ql.from_pretrained(write("qwen2"), "wint8").save_pretrained({str(folder := scratch())!r})
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    model = load(folder)
    assert len(schemes(model)) == 8 and 0 < error(logits(model), logits(load(float_folder("qwen2")))) < 0.03
    assert "hidden_size" in repr(model.fd_config.model_config.pretrained_config)  # The server logs it.


def test_options_in_a_side_file_and_a_quantized_head():
    stored, rounded = models.as_gptq(
        models.tensors("qwen3"), lambda name: models.is_projection(name) or name == "lm_head.weight"
    )
    folder = models.write(scratch(), "qwen3", stored)
    (folder / "quantize_config.json").write_text(json.dumps(models.GPTQ))
    with pytest.warns(UserWarning, match="holds lm_head as floats"):
        model = load(folder)
    assert error(logits(model), float_logits("qwen3", rounded)) < EXACT


def test_a_quantized_router_keeps_its_correction_bias():
    source, folder = float_folder("glm"), scratch()
    assert cli.main(["quantize", str(source), "-o", str(folder), "--scheme=wint8", "--include=gate"]) == 0
    with pytest.warns(UserWarning, match="holds .*gate as floats"):
        model = load(folder)
    assert error(logits(model), logits(load(source))) < 0.05


def test_faults_are_named(ql):
    stored, _ = models.as_awq(models.tensors("qwen3moe"))
    folder = models.write(scratch(), "qwen3moe", stored, quantization_config=models.AWQ)
    with pytest.raises(NotImplementedError, match="default_v1"):
        load(folder, "--load_choices", "default")
    del stored[lost := "model.layers.1.mlp.experts.2.up_proj.qzeros"]
    with pytest.raises(ValueError, match=f"{lost} is missing"):
        load(models.write(scratch(), "qwen3moe", stored, quantization_config=models.AWQ))
    ql.register_fastdeploy(layers="linears")
    with pytest.raises(NotImplementedError, match=r"cannot serve model\.layers\.0\.mlp\.experts itself"):
        load(folder)
