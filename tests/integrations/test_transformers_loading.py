"""`from_pretrained` quantizes while it loads."""

import copy
import json
import re
from functools import partial
from itertools import accumulate

import pytest

from tests.checks import ROOT, run_python
from tests.integrations.tiny_transformers import (
    TOKENS,
    Auto,
    assert_same,
    quantized_paths,
    saved,
    tiny,
    torch,
    transformers,
)


@pytest.fixture
def ql(torch_cpu):
    return torch_cpu.ql


@pytest.fixture
def accelerate():
    return pytest.importorskip("accelerate")


@pytest.mark.parametrize(
    ("kind", "settings", "dtype"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True}, torch.bfloat16),
        ("llama", {"tie_word_embeddings": False}, torch.float32),
        ("gpt_neox", {}, torch.float32),  # its head has another name in the files
    ],
)
def test_the_bytes_are_those_of_quantize_model(ql, tmp_path, kind, settings, dtype):
    folder, overrides = saved(tmp_path, kind, **settings), {"layers.1.mlp": "wint8", "mlp": "wfp8"}
    request = ql.QLayersConfig("wint4", r"re:.*0\.\w+\.(o_proj|dense)", overrides=overrides, group_size=64)
    model, report = Auto.from_pretrained(
        folder, quantization_config=request, dtype=dtype, output_loading_info=True
    )
    assert not any(report.values())

    expected = Auto.from_pretrained(folder, dtype=dtype)
    head = next(
        path for path, module in expected.named_modules() if module is expected.get_output_embeddings()
    )
    ql.quantize_model(
        expected, ql.get_config("wint4", group_size=64), [*request.skip, head], overrides=overrides
    )
    schemes = {model.get_submodule(path).quant_config.name for path in quantized_paths(ql, model)}
    assert schemes == {"wint4", "wint8", "wfp8"}
    assert model.dtype == dtype and not any(module.training for module in model.modules())
    assert_same(model, expected)
    assert_same(copy.deepcopy(model), expected)
    generated = [
        m.generate(TOKENS, max_new_tokens=4, min_new_tokens=4, do_sample=False) for m in (model, expected)
    ]
    assert generated[0].shape == (1, 16) and torch.equal(*generated)


@pytest.mark.parametrize("tied", [False, True])
def test_an_override_quantizes_a_head_that_is_not_tied(ql, tmp_path, tied):
    folder = saved(tmp_path, tie_word_embeddings=tied)
    model = Auto.from_pretrained(
        folder, quantization_config=ql.QLayersConfig("wint8", overrides={"lm_head": "wint8"})
    )
    assert isinstance(model.lm_head, ql.Linear) != tied
    assert_same(model, ql.quantize_model(Auto.from_pretrained(folder), "wint8"))


def test_linears_whose_parents_read_them_are_quantized(ql, tmp_path):
    auto = transformers.AutoModelForSeq2SeqLM
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=64, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4)
    auto.from_config(config).save_pretrained(tmp_path)
    model = auto.from_pretrained(tmp_path, quantization_config=ql.QLayersConfig("wint8"))
    assert isinstance(model.encoder.block[0].layer[1].DenseReluDense.wo, ql.Linear)
    expected = ql.quantize_model(auto.from_pretrained(tmp_path), "wint8")
    assert_same(model, expected, decoder_input_ids=TOKENS)


def test_what_the_files_lack_stays_float(ql, tmp_path):
    model = tiny()
    state = {name: t for name, t in model.state_dict().items() if "0.mlp.up_proj" not in name}
    model.save_pretrained(tmp_path, state_dict=state)
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(tmp_path, quantization_config=ql.QLayersConfig("wint8"))
    assert model.score.weight.requires_grad and model.model.layers[0].mlp.up_proj.weight.requires_grad
    assert len(quantized_paths(ql, model)) == 13


def peak_bytes(folder, load):
    """The most that torch's CPU allocator held at once, apart from the mapped file."""
    mapped = (folder / "model.safetensors").stat().st_size
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        load(folder)
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(accumulate(size for size in sizes if abs(size) != mapped))


def test_the_float_model_is_never_held(ql, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the profiler sees one thread
    model = tiny(num_hidden_layers=6)
    floats = 4 * model.num_parameters()
    # Saved in another dtype, so that each weight is a copy rather than a view of the mapped file.
    model.bfloat16().save_pretrained(source := tmp_path / "float")
    load = partial(Auto.from_pretrained, dtype=torch.float32)
    quantizing = partial(load, quantization_config=ql.QLayersConfig("nvfp4"))
    assert peak_bytes(source, lambda folder: ql.quantize_model(load(folder), "nvfp4")) >= floats
    assert peak_bytes(source, quantizing) < floats / 4
    quantizing(source).save_pretrained(tmp_path / "ours")
    assert peak_bytes(tmp_path / "ours", load) < floats / 4


def test_bad_requests_are_refused(ql, tmp_path):
    def load(request=None, **options):
        Auto.from_pretrained(tmp_path, quantization_config=request or ql.QLayersConfig("wint8"), **options)

    with pytest.raises(ValueError, match="unknown option 'groupsize'"):
        ql.QLayersConfig("wint4", groupsize=64)
    model = tiny()
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="'typo' matches no"):
        load(ql.QLayersConfig("wint8", "typo"))
    with pytest.raises((ValueError, RuntimeError), match=r"must have shape|mismatched"):
        load(intermediate_size=128)

    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        load()
    model.config.quantization_config = {"quant_method": "one that transformers passes over"}
    model.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="already quantized"):
        load()


def test_the_config_survives_json(ql):
    request = ql.QLayersConfig("wint4", "a", overrides={"z": None, "b": "wint8"}, method="cpu", group_size=32)
    assert vars(ql.QLayersConfig.from_dict(json.loads(request.to_json_string()))) == vars(request)


def test_a_device_map_over_several_devices(ql, accelerate, tmp_path, monkeypatch):
    # To accelerate these are two devices, so it hooks the modules as it would on two GPUs.
    monkeypatch.setattr("accelerate.utils.modeling.check_device_same", lambda a, b: a.type == b.type)
    places = {"model.embed_tokens": "cpu:0", "model.rotary_emb": "cpu:0", "model.layers.0": "cpu:0"}
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "cpu:1")
    folder = saved(tmp_path / "float", "mixtral", num_key_value_heads=4, num_local_experts=2)
    expected = ql.quantize_model(Auto.from_pretrained(folder), "nvfp4")
    request = ql.QLayersConfig("nvfp4", overrides={"lm_head": "nvfp4"})
    model = Auto.from_pretrained(folder, quantization_config=request, device_map=places)
    model.save_pretrained(tmp_path / "ours")
    for loaded in (model, Auto.from_pretrained(tmp_path / "ours", device_map=places)):
        assert loaded.lm_head._hf_hook.execution_device == "cpu:1"
        assert_same(loaded, expected)
    with pytest.raises(ValueError, match="cannot offload"):
        Auto.from_pretrained(folder, quantization_config=request, device_map=places | {"lm_head": "disk"})


def test_an_automatic_device_map_counts_quantized_bytes(ql, accelerate, tmp_path):
    folder, request = saved(tmp_path / "float", num_hidden_layers=4), ql.QLayersConfig("nvfp4")
    floats = (folder / "model.safetensors").stat().st_size
    roomy, tight = ({"device_map": "auto", "max_memory": {"cpu": floats // part}} for part in (3, 10))
    model = Auto.from_pretrained(folder, quantization_config=request, **roomy)
    model.save_pretrained(tmp_path / "ours")
    assert_same(Auto.from_pretrained(tmp_path / "ours", **roomy), model)
    with pytest.raises(ValueError, match="cannot offload"):
        Auto.from_pretrained(folder, quantization_config=request, **tight)


@pytest.mark.gpu
def test_loading_onto_a_gpu(cuda_kit, tmp_path, monkeypatch):
    # transformers asks for accelerate with any device map, but uses it only for several devices.
    monkeypatch.setattr("transformers.integrations.accelerate.is_accelerate_available", lambda *_: True)
    ql, options = cuda_kit.ql, {"dtype": torch.bfloat16, "device_map": "cuda"}
    folder = saved(tmp_path / "float", num_hidden_layers=8, intermediate_size=512)
    expected = Auto.from_pretrained(folder, **options)
    floats = 2 * expected.num_parameters()
    ql.quantize_model(expected, "nvfp4", "lm_head")

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = Auto.from_pretrained(folder, quantization_config=ql.QLayersConfig("nvfp4"), **options)
    assert torch.cuda.max_memory_allocated() - before < 0.7 * floats
    model.save_pretrained(tmp_path / "ours")
    for loaded in (model, Auto.from_pretrained(tmp_path / "ours", **options)):
        assert all(tensor.is_cuda for tensor in (*loaded.parameters(), *loaded.buffers()))
        assert loaded.model.layers[0].mlp.up_proj.method.name == "cuda"
        assert_same(loaded, expected)


def test_the_samples_in_the_docs_run(ql, tmp_path, monkeypatch):
    tokenizers = pytest.importorskip("tokenizers")
    monkeypatch.chdir(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(saved("tiny"))
    samples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/transformers.md").read_text(), re.DOTALL)
    exec(re.sub('"HuggingFaceTB/[^"]*"', '"tiny"', "\n".join(samples)), results := {})
    assert len(quantized_paths(ql, results["model"])) == 14


def test_qlayers_alone_does_not_import_transformers():
    code = """
import torch
from qlayers.torch import *
quantize_model(torch.nn.Sequential(torch.nn.Linear(8, 8)), None)
assert "transformers" not in sys.modules
"""
    run_python(code)
