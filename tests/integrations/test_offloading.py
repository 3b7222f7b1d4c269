"""accelerate offloads our layers whole."""

import copy

import pytest

from tests.integrations.tiny_transformers import TOKENS, assert_same, saved, tiny, torch

accelerate = pytest.importorskip("accelerate")
MIXTRAL = {"num_key_value_heads": 4, "num_local_experts": 2}
PLACES = dict.fromkeys(
    ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], "cpu"
)


@pytest.fixture
def ql(torch_cpu):
    return torch_cpu.ql


@pytest.mark.parametrize("scheme", ["wint4", "tensor_wise_fp8"])
@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_layers_hold_no_memory_between_calls(ql, tmp_path, device, place, scheme):
    model = ql.quantize_model(tiny("mixtral", **MIXTRAL, attention_bias=True).bfloat16(), scheme)
    expected, before = copy.deepcopy(model).to(device), copy.deepcopy(model)
    if place == "cpu":
        accelerate.cpu_offload(model, device)
    else:
        accelerate.disk_offload(model, tmp_path, device)
    for _ in range(2):
        with torch.no_grad():
            assert torch.equal(*(m(TOKENS.to(device)).logits for m in (model, expected)))
        assert all(parameter.is_meta for parameter in model.parameters())
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_same(model.cpu(), before)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_from_pretrained_takes_a_map_that_offloads(ql, tmp_path, is_quantized):
    expected = ql.from_pretrained(folder := saved(tmp_path / "float", "mixtral", **MIXTRAL), "wint4")
    if is_quantized:
        expected.save_pretrained(folder := tmp_path / "quantized")
    for options in (
        {"device_map": PLACES | {"model.layers.1": "disk"}},
        {"device_map": "auto", "max_memory": {"cpu": expected.get_memory_footprint() * 9 // 10}},
    ):
        scheme = None if is_quantized else "wint4"
        model = ql.from_pretrained(folder, scheme, offload_folder=tmp_path / "offload", **options)
        assert model.model.layers[1].self_attn.q_proj.weight.is_meta
        with torch.no_grad():
            assert torch.equal(model(TOKENS).logits, expected(TOKENS).logits)
    with pytest.raises(ValueError, match="offloaded"):
        model.save_pretrained(tmp_path / "nothing")


def test_a_parent_that_loads_its_layers_is_refused(ql):
    model = ql.quantize_model(tiny(), "wint8")
    accelerate.cpu_offload(model, "cpu", preload_module_classes=["LlamaMLP"])
    with pytest.raises(RuntimeError, match="offloaded by the layer's parent"):
        model(TOKENS)


def test_gradients_cross_offloaded_layers(ql):
    model = ql.quantize_model(tiny(), "wint8")
    x = model.model.embed_tokens(TOKENS).detach().requires_grad_()
    expected = torch.autograd.grad(model(inputs_embeds=x).logits.sum(), x)
    accelerate.cpu_offload(model, "cpu")
    assert torch.equal(*torch.autograd.grad(model(inputs_embeds=x).logits.sum(), x), *expected)
