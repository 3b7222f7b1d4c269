"""Plain transformers, with compressed-tensors, reads what we save."""

import copy

import pytest

from qlayers import get_config
from tests.checks import CONFIGS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

WEIGHT_ONLY = ["wint8-g-1", "wint4-g64", "wint4-g32-zeros", "wint8-g-1-zeros", "wfp8", "block-a16"]


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=1, tie_word_embeddings=True
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_logits_match(torch_cpu, tmp_path, name, mixed):
    ql, reference = torch_cpu.ql, tiny_llama()
    overrides = {"up_proj": get_config("wint4", group_size=128), "o_proj": None} if mixed else {}
    model = ql.quantize_model(copy.deepcopy(reference), CONFIGS[name], "lm_head", overrides=overrides)
    ql.save_checkpoint(model, tmp_path)
    for path, layer in model.named_modules():
        if isinstance(layer, ql.Linear):
            reference.get_submodule(path).weight.data = layer.dequantized_weight()

    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    tokens = torch.arange(16)[None]
    with torch.no_grad():
        torch.testing.assert_close(theirs(tokens).logits, reference(tokens).logits, rtol=0, atol=0)
