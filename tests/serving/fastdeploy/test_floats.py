"""Float checkpoints, quantized as they load."""

import numba
import numpy as np
import paddle
import pytest

from tests.serving import models
from tests.serving.fastdeploy.conftest import float_folder, schemes
from tests.serving.fastdeploy.harness import load, logits
from tests.serving.models import error
from tests.serving.offline import scratch

EIGHT_BITS = 0.03  # The error of INT8 weights is about a hundredth.


@pytest.mark.parametrize("kind", ["qwen2", "qwen3moe", "ernie", "glm", "gptoss", "deepseek"])
def test_every_model(kind):
    reference, model = load(float_folder(kind)), load(float_folder(kind), "--quantization", "wint8")
    wanted = [path for path, _ in reference.named_sublayers() if path.endswith(("_proj", "mqa", ".experts"))]
    assert list(schemes(model)) == wanted
    for phase in ("prefill", "decode"):
        assert 0 < error(logits(model, phase=phase), logits(reference)) < EIGHT_BITS


@pytest.mark.parametrize("loader", ["default", "default_v1"])
def test_paddles_layout(loader):
    folder = float_folder("ernie", "paddle")
    model = load(folder, "--quantization", "wint8", "--load_choices", loader)
    assert 0 < error(logits(model), logits(load(folder))) < EIGHT_BITS


@pytest.mark.parametrize(
    ("name", "options", "most"),
    [
        ("wint4", {"name": "wint4"}, 0.4),
        ("block_wise_fp8", {"name": "block_wise_fp8"}, 0.15),
        ("wfp8afp8", {"name": "wfp8afp8"}, 0.15),
        ("mxfp8", {"name": "mxfp8"}, 0.15),
        ("mxfp4", {"name": "mxfp4"}, 0.4),
        ("nvfp4", {"name": "nvfp4"}, 0.4),
        ("w4a8", {"name": "wint4", "activations": "int8_per_token"}, 0.4),
    ],
)
def test_every_config(name, options, most):
    model = load(folder := float_folder("glm"), "--quantization", name)
    assert len(schemes(model)) == 9
    assert all(options.items() <= scheme.to_dict().items() for scheme in schemes(model).values())
    assert 0 < error(logits(model), logits(load(folder))) < most


@pytest.mark.parametrize("layout", ["torch", "paddle"])
def test_mix_quant_heeds_group_size(layout):
    asked = {"quantization": "mix_quant", "dense_quant_type": "wint8", "moe_quant_type": "wint4"}
    model = load(folder := float_folder("ernie", layout), "--quantization", asked | {"group_size": 32})
    found = {(path.endswith(".experts"), s.name, s.group_size) for path, s in schemes(model).items()}
    assert found == {(False, "wint8", 32), (True, "wint4", 32)}
    assert 0 < error(logits(model), logits(load(folder))) < 0.2


@pytest.mark.parametrize(("layers", "theirs"), [("linears", "mlp.experts"), ("experts", "self_attn.o_proj")])
def test_only_one_kind_of_layer(ql, monkeypatch, layers, theirs):
    monkeypatch.setenv("QLAYERS_FASTDEPLOY_LAYERS", layers)
    ql.register_fastdeploy()
    folder = float_folder("qwen3moe")
    # FastDeploy has no mxfp8, so the other kind stays float. Its wint8 builds here, but cannot compute.
    model = load(folder, "--quantization", "mxfp8")
    assert {path.endswith(".experts") for path in schemes(model)} == {layers == "experts"}
    assert 0 < error(logits(model), logits(load(folder))) < 0.15
    model = load(folder, "--quantization", "wint8", "--load_choices", "dummy")
    method = dict(model.named_sublayers())[f"model.layers.0.{theirs}"].quant_method
    assert type(method.quant_config).__module__.startswith("fastdeploy.") and schemes(model)


def test_names_that_are_given_back(ql):
    ql.register_fastdeploy([])
    assert not schemes(load(float_folder("qwen2"), "--quantization", "wint8", "--load_choices", "dummy"))


@pytest.mark.parametrize(("name", "options"), [("wint4", {}), ("nvfp4", {}), (None, models.FP8)])
@pytest.mark.parametrize("kind", ["qwen3moe", "gptoss"])
def test_dummy_weights_need_no_files(kind, name, options):
    folder = models.write(scratch(), kind, **({"quantization_config": options} if options else {}))
    for file in folder.glob("model*"):
        file.unlink()
    model = load(folder, "--load_choices", "dummy", *(["--quantization", name] if name else []))
    assert len(schemes(model)) == 6 and np.isfinite(logits(model)).all()


def test_the_weight_cache_is_refused_before_it_is_written(monkeypatch):
    monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1")
    files = sorted((folder := models.write(scratch(), "qwen2")).rglob("*"))
    with pytest.raises(NotImplementedError, match="FD_ENABLE_MODEL_LOAD_CACHE"):
        load(folder, "--quantization", "wint8")
    assert sorted(folder.rglob("*")) == files


@pytest.mark.parametrize("kind", ["qwen2", "glm"])
def test_a_static_graph(kind):
    from fastdeploy.model_executor.graph_optimization.utils import sot_warmup_guard

    flags = float_folder(kind), "--quantization", "wint8"
    eager = load(*flags)
    model = load(*flags, "--graph_optimization_config", {"use_cudagraph": False, "graph_opt_level": 1})
    with sot_warmup_guard(True):  # FastDeploy raises if the graph breaks.
        logits(model)
    for tokens in (models.TOKENS, (1, 2, 3)):
        assert error(logits(model, tokens), logits(eager, tokens)) < 1e-5


def test_kernels_are_compiled_while_loading(monkeypatch):
    """No other test runs in float16, so no kernel for it is there beforehand. Float layers cannot run."""
    model = load(float_folder("glm"), "--quantization", "wint8", dtype="float16")
    block, late = model.model.layers[1], []
    monkeypatch.setattr(numba.core.dispatcher.Dispatcher, "add_overload", lambda _, made: late.append(made))
    for count in (1, 5, 64):
        x = paddle.randn([count, models.HIDDEN]).cast("float16")
        block.self_attn.qkv_proj(x)
        block.mlp.experts(x, lambda x: x[:, : models.EXPERTS].cast("float32"))
    assert not late
