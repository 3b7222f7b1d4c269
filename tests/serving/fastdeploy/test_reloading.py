"""Reinforcement learning: new weights take effect whole."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import paddle
import pytest

from qlayers import cli
from tests.serving import models
from tests.serving.fastdeploy import harness
from tests.serving.fastdeploy.conftest import float_folder, float_logits, weights
from tests.serving.fastdeploy.harness import load, logits
from tests.serving.models import error
from tests.serving.offline import scratch

INT8 = "--quantization", "wint8"


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def assert_same(model, other):
    for phase in ("prefill", "decode"):
        np.testing.assert_array_equal(logits(model, phase=phase), logits(other, phase=phase))


@pytest.mark.parametrize(
    ("kind", "layout", "layers"),
    [
        ("qwen2", "torch", "all"),
        ("ernie", "paddle", "all"),
        ("ernie", "torch", "linears"),
        ("gptoss", "torch", "all"),
        ("deepseek", "torch", "all"),
        ("deepseek", "torch", "experts"),
    ],
)
def test_floats_again(ql, kind, layout, layers):
    from fastdeploy.model_executor.utils import process_final_after_loading

    ql.register_fastdeploy(layers=layers)
    flags = INT8 if layers == "all" else ("--quantization", "mxfp8")
    model, later = load(float_folder(kind, layout), *flags), float_folder(kind, layout, seed=1)
    before, expected = addresses(model), load(later, *flags)
    model.load_weights(weights(later))
    assert_same(model, expected)
    process_final_after_loading(model, model.fd_config)
    assert_same(model, expected)
    assert addresses(model) == before


def test_floats_in_several_calls():
    model, later = load(float_folder("glm"), *INT8), float_folder("glm", seed=1)
    tensors = dict(weights(later))
    last = tensors.pop(name := "model.layers.1.self_attn.k_proj.weight")
    model.load_weights(tensors.items())
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.qkv_proj\.weight was not loaded in full"):
        logits(model)
    model.load_weights([(name, last)])
    assert_same(model, load(later, *INT8))


def test_a_load_that_breaks_off_leaves_no_mixture_that_runs():
    model, later = load(float_folder("glm"), *INT8), float_folder("glm", seed=1)

    def interrupted():
        yield from (item for item in weights(later) if "layers.0." in item[0])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.load_weights(interrupted())
    with pytest.raises(RuntimeError, match="load_weights broke off"):
        logits(model)
    model.load_weights(weights(later))
    assert_same(model, load(later, *INT8))


def test_nor_does_one_from_a_quantized_checkpoint(monkeypatch):
    first, later, faulty = (
        models.write(scratch(), "qwen2", stored, quantization_config=models.AWQ)
        for stored in (models.as_awq(models.tensors("qwen2", seed=seed))[0] for seed in range(3))
    )
    model = load(first)
    with pytest.raises(ValueError, match="is missing"):  # This is found before anything changes.
        model.load_weights([item for item in weights(faulty) if "1.mlp.up_proj.qzeros" not in item[0]])
    assert_same(model, load(first))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            model.qwen2.layers[1].mlp.down_proj.quantized, "_receive", Mock(side_effect=KeyboardInterrupt)
        )
        model.load_weights(weights(later))
    with pytest.raises(RuntimeError, match="interrupted"):
        logits(model)
    model.load_weights(weights(later))
    assert_same(model, load(later))


@pytest.mark.parametrize("source", ["files", "memory"])
@pytest.mark.parametrize(
    ("kind", "convert", "options"),
    [
        ("deepseek", models.as_fp8, models.FP8),
        ("qwen2", models.as_gptq, models.GPTQ),
        ("gptoss", models.as_mxfp4, models.MXFP4),
    ],
)
def test_a_quantized_checkpoint_again(kind, convert, options, source):
    first, later = (
        models.write(
            scratch(), kind, convert(models.tensors(kind, seed=seed))[0], quantization_config=options
        )
        for seed in (0, 1)
    )
    model = load(first)
    before = addresses(model)
    model.load_weights(weights(later) if source == "files" else list(weights(later)))
    assert_same(model, load(later))
    assert addresses(model) == before


def test_floats_into_a_model_from_a_quantized_checkpoint():
    stored, _ = models.as_fp8(models.tensors("deepseek"))
    model = load(
        models.write(scratch(), "deepseek", stored, all_experts=True, quantization_config=models.FP8)
    )
    model.load_weights(list(weights(float_folder("deepseek", seed=1))))
    expected = float_logits("deepseek", models.tensors("deepseek", seed=1), all_experts=True)
    assert error(logits(model, phase="decode"), expected) < 0.15


def test_layers_that_fastdeploy_quantized_are_not_loaded_in_part(ql):
    ql.register_fastdeploy(layers="linears")
    stored, _ = models.as_fp8(models.tensors("qwen3moe"))
    model = load(folder := models.write(scratch(), "qwen3moe", stored, quantization_config=models.FP8))
    with pytest.raises(NotImplementedError, match="quantized by FastDeploy itself"):
        model.load_weights(weights(folder))


@pytest.mark.parametrize(("kind", "name"), [("qwen3moe", "wint8"), ("qwen2", "block_wise_fp8")])
def test_dynamic_load_weight(monkeypatch, kind, name):
    """The trainer's `RolloutModel` quantizes, and the server's manager takes its snapshots."""
    from fastdeploy.rl.dynamic_weight_manager import DynamicWeightManager
    from fastdeploy.rl.rollout_model import RolloutModel

    for method in ("_log_memory", "_update_shared_status"):  # They need a GPU and the engine.
        monkeypatch.setattr(DynamicWeightManager, method, lambda *_: None)
    folder = models.write(scratch(), kind, moe_use_aux_free=False)
    flags = folder, "--quantization", name, "--dynamic_load_weight", "--load_strategy", "ipc_snapshot"
    trainer = RolloutModel(SimpleNamespace(initialize=lambda: harness.config(*flags)))

    def publish(seed):
        trainer.load_weights(weights(float_folder(kind, seed=seed)))
        paddle.save(trainer.state_dict(), str(folder / "model_state.tp0.0.pdparams"), safetensors=True)
        return load(float_folder(kind, seed=seed), "--quantization", name)

    model, expected = load(*flags), publish(1)
    manager = DynamicWeightManager(model.fd_config, model, 0)
    assert_same(model, expected)
    assert error(logits(model), logits(load(float_folder(kind, seed=1)))) < 0.15
    manager.clear_parameters()
    assert not any(tensor._is_initialized() for tensor in model.parameters() if 0 not in tensor.shape)
    layer = next(layer for layer in model.sublayers() if hasattr(layer, "quantized"))
    with pytest.raises(RuntimeError, match="has no weights"):
        layer(paddle.ones([1, models.HIDDEN]))
    expected = publish(2)
    manager.update_parameters()
    manager.finalize_update()
    assert_same(model, expected)
    manager.clear_parameters()
    model.load_weights(weights(float_folder(kind, seed=2)))
    assert_same(model, expected)


def converted(scheme, seed=0):
    source, folder = float_folder("qwen2", seed=seed), scratch()
    assert cli.main(["quantize", str(source), "-o", str(folder), "--scheme", scheme]) == 0
    return folder


@pytest.mark.parametrize("scheme", ["wint4", "w8a8"])
def test_a_model_from_floats_refuses_codes(scheme):
    before, folder = logits(model := load(float_folder("qwen2"), *INT8)), converted(scheme, seed=1)
    with pytest.raises(ValueError, match="loads only floats"):
        model.load_weights(weights(folder))
    np.testing.assert_array_equal(logits(model), before)
    with pytest.raises(ValueError, match="loads only floats"):
        model.load_weights(list(weights(folder)))


def test_our_own_8_bit_codes_from_memory():
    model, folder = load(converted("mxfp8")), converted("mxfp8", seed=1)
    model.load_weights(list(weights(folder)))
    assert_same(model, load(folder))
