"""Calibration of transformers' own models."""

import copy
import warnings

import pytest

from qlayers import get_config
from tests.integrations.architectures import ARCHITECTURES, initialized, inputs, torch
from tests.integrations.tiny_transformers import quantized_paths

ql = pytest.importorskip("qlayers.torch")

INT4 = get_config("wint4", group_size=32)
# Conv1D, fused experts with and without biases and choices, experts that become linears, and an encoder.
QUICK = (
    "GPT2LMHeadModel",
    "GptOssForCausalLM",
    "Llama4ForCausalLM",
    "JetMoeForCausalLM",
    "T5ForConditionalGeneration",
)


def untrained(name):
    model = initialized(name).eval()
    for parameter in model.parameters():  # Biases and some matrices begin as zeros, which hide mistakes.
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def batches(model, count=2):
    """Of few distinct tokens, so that inputs are correlated even with random weights."""
    random = torch.Generator().manual_seed(1)

    def varied(x):
        x = x.repeat(12, *[1] * (x.ndim - 1))
        if x.is_floating_point():
            return x + 0.1 * torch.randn(x.shape, generator=random)
        return torch.randint(3, 30, x.shape, generator=random).where(x < 100, x)

    return [{name: varied(x).to(model.device) for name, x in inputs(model).items()} for _ in range(count)]


def errors(original, config):
    """With calibration and without, on batches that it has not seen."""
    *seen, unseen = batches(original, 3)
    models = [ql.quantize_model(copy.deepcopy(original), config, calibration=b) for b in (seen, None)]
    return models[0], *(ql.evaluate(model, original, [unseen]) for model in models)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in ARCHITECTURES]
)
def test_it_gains(name):
    original = untrained(name)
    settings = original.config.to_dict()
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if name in QUICK else "ignore", "calibration saw too few")
        model, found, nearest = errors(original, INT4)
    assert found.error < 0.95 * nearest.error
    assert all(
        error < 1.05 * nearest.layers[path] for path, error in found.layers.items() if "experts" in path
    )
    assert model.config.to_dict() == settings
    assert all(path.startswith(tuple(found.layers)) for path in quantized_paths(ql, model))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", QUICK)
def test_it_gains_on_a_gpu(name, dtype):
    _, found, nearest = errors(untrained(name).to("cuda", getattr(torch, dtype)), INT4)
    assert found.error < 0.95 * nearest.error


def test_fused_experts_get_static_scales_and_an_idle_one_is_named(tmp_path):
    original = untrained("GptOssForCausalLM")
    original.model.layers[0].mlp.router.bias.data[2] = -1e4
    with pytest.warns(UserWarning, match=r"rounded to nearest: model.layers.0.mlp.experts.2$"):
        model, found, nearest = errors(original, "tensor_wise_fp8")
    path = "model.layers.0.mlp.experts"
    scales = {
        name: tensor for name, tensor in model.get_submodule(path).state_dict().items() if "input" in name
    }
    assert len(scales) == 2 and scales["w13_input_scale"].max() != scales["w2_input_scale"].max()
    assert found.layers[path] < nearest.layers[path]
    ql.save_checkpoint(model, tmp_path)
    batch = inputs(model)
    assert ql.load_checkpoint(untrained("GptOssForCausalLM"), tmp_path)(**batch).logits.equal(
        model(**batch).logits
    )


def test_fused_experts_static_scales_cover_every_call():
    class Twice(torch.nn.Module):
        def forward(self, x, gains):
            return [self.block(x * gain) for gain in gains]

    original, x = Twice(), torch.randn(1, 256, 64)
    original.block = untrained("MixtralForCausalLM").model.layers[0].mlp
    scales = []
    for gains in (1, 4), (4,):
        model = ql.quantize_model(copy.deepcopy(original), "tensor_wise_fp8", calibration=[(x, gains)])
        scales.append(
            {name: t.max().item() for name, t in model.state_dict().items() if "input_scale" in name}
        )
    assert len(scales[0]) == 2 and scales[0] == pytest.approx(scales[1], rel=0.1)


def test_an_encoder_s_padding_is_not_its_decoder_s():
    original = untrained("T5ForConditionalGeneration").eval()
    model, batch = ql.quantize_model(copy.deepcopy(original), "wint4"), inputs(original)
    batch["attention_mask"] = torch.tensor([[1] * 3 + [0] * 5] * 2)
    exact, found = (one(**batch).logits.detach() for one in (original, model))
    error = (found - exact).norm() / exact.norm()
    assert ql.evaluate(model, original, [batch]).error == pytest.approx(error.item(), rel=1e-4)
    other = batch | {"input_ids": batch["input_ids"] * batch["attention_mask"]}
    first, second = (ql.evaluate(model, original, [one]).layers for one in (batch, other))
    assert all(first[path] == second[path] for path in first if path.startswith("encoder"))
