"""Adapters train on a model that was quantized while it loaded."""

import pytest

from tests.integrations.tiny_transformers import TOKENS, Auto, contents, saved, torch
from tests.layers.moe.test_transformers import assert_close, experts_of, random_model


class Lora(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, 4, bias=False)
        self.up = torch.nn.Linear(4, base.out_features, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.fixture
def load(torch_cpu, tmp_path):
    folder = saved(tmp_path / "float")
    return lambda: Auto.from_pretrained(folder, quantization_config=torch_cpu.ql.QLayersConfig("wint4"))


def assert_trains(model):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    before, optimizer, losses = contents(model), torch.optim.Adam(trained.values(), 0.02), []
    for _ in range(10):
        losses.append(model(TOKENS, labels=TOKENS).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.3
    assert {name for name, value in contents(model).items() if value != before[name]} == trained.keys()


def test_a_plain_wrapper_trains(load):
    model = load().requires_grad_(False)
    attention = model.model.layers[0].self_attn  # so that gradients cross every later layer
    attention.q_proj, attention.v_proj = Lora(attention.q_proj), Lora(attention.v_proj)
    assert_trains(model)


def test_peft_trains_a_mixture_of_experts(torch_cpu):
    """The adapters' gradients are those of transformers' own experts, at the quantized values."""
    peft, ql = pytest.importorskip("peft"), torch_cpu.ql
    floats, quantized = random_model("qwen3_moe"), random_model("qwen3_moe")
    ql.quantize_model(quantized, "wint8", skip=["self_attn", "lm_head"])
    stacks = experts_of(floats).gate_up_proj, experts_of(floats).down_proj
    for stack, values in zip(stacks, experts_of(quantized).dequantized_weights(), strict=True):
        stack.data.copy_(values)
    found = []
    for base in floats, quantized:
        torch.manual_seed(0)
        lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(base, lora).train()
        base.model.layers[0].mlp.gate.requires_grad_()
        base.gradient_checkpointing_enable()
        model(TOKENS, labels=TOKENS).loss.backward()
        found.append([parameter.grad for parameter in model.parameters() if parameter.requires_grad])
    for expected, got in zip(*found, strict=True):
        assert expected.any()
        assert_close(got, expected)
    assert_trains(model)


def test_peft_trains_saves_and_loads(torch_cpu, load, tmp_path):
    peft = pytest.importorskip("peft")

    def config():
        lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
        lora._register_custom_module({torch_cpu.ql.Linear: peft.tuners.lora.Linear})
        return lora

    assert_trains(model := peft.get_peft_model(load(), config()))
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(load(), tmp_path / "adapter", config=config())
    assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)
