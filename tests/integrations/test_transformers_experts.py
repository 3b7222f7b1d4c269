"""Fused experts are quantized while they load, and saved and loaded again."""

import pytest
from safetensors.torch import load_file, save_file

from tests.integrations.tiny_transformers import TOKENS, Auto, assert_same, hollow, saved, torch

SIZES = {"num_key_value_heads": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "head_dim": 32}
MODELS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 64},
    "mixtral": {"num_local_experts": 4},  # its files have other names
    "gpt_oss": {"num_local_experts": 4},  # transposed, interleaved and with biases
}


@pytest.fixture
def ql(torch_cpu):
    return torch_cpu.ql


@pytest.fixture(params=MODELS)
def folder(request, tmp_path):
    return saved(tmp_path / "float", request.param, **SIZES | MODELS[request.param])


def test_they_load_and_come_back(ql, folder, tmp_path):
    model = Auto.from_pretrained(folder, quantization_config=ql.QLayersConfig("nvfp4", "layers.0.mlp"))
    assert [isinstance(layer.mlp.experts, ql.FusedMoE) for layer in model.model.layers] == [False, True]
    assert not any(module.training for module in model.modules())
    assert_same(model, ql.quantize_model(Auto.from_pretrained(folder), "nvfp4", ["layers.0.mlp", "lm_head"]))
    model.save_pretrained(ours := tmp_path / "ours", max_shard_size="100KB")
    assert_same(Auto.from_pretrained(ours), model)
    assert_same(ql.load_checkpoint(hollow(ours), ours), model)


WINT4 = {"name": "wint4", "group_size": 32}


@pytest.mark.parametrize(
    ("kind", "options", "format"),
    [
        ("qwen3_moe", {}, "compressed-tensors"),
        ("mixtral", {"skip": "layers.0.mlp"}, "compressed-tensors"),
        ("gpt_oss", {"skip": "experts"}, "compressed-tensors"),
        ("gpt_oss", {}, "qlayers"),
        ("qwen3_moe", {"symmetric": False}, "qlayers"),
        ("qwen3_moe", {"overrides": {"layers.1.mlp": "wint8"}}, "qlayers"),
    ],
)
def test_the_format_is_one_that_from_pretrained_reads(ql, tmp_path, kind, options, format):
    pytest.importorskip("compressed_tensors")
    folder = saved(tmp_path / "float", kind, **SIZES | MODELS[kind], initializer_range=0.1)
    model = Auto.from_pretrained(folder, quantization_config=ql.QLayersConfig(WINT4, **options))
    model.save_pretrained(tmp_path / "theirs")
    ql.save_checkpoint(model, tmp_path / "ours")
    for writer in "theirs", "ours":
        loaded, report = Auto.from_pretrained(tmp_path / writer, output_loading_info=True)
        assert loaded.config.quantization_config.quant_method == format and not any(report.values())
        with torch.no_grad():
            torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=1e-4)


def test_half_of_the_experts_is_refused(ql, tmp_path):
    file = saved(tmp_path, "gpt_oss", **SIZES | MODELS["gpt_oss"]) / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(file).items() if "1.mlp.experts.down" not in name}
    save_file(tensors, file)
    with pytest.raises(ValueError, match=r"has only gate_up_proj.* of model\.layers\.1\.mlp\.experts"):
        Auto.from_pretrained(tmp_path, quantization_config=ql.QLayersConfig("wint8"))
