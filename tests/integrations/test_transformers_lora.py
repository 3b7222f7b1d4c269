"""Adapters train on a model that was quantized while it loaded."""

import pytest

from tests.integrations.tiny_transformers import TOKENS, Auto, contents, saved, torch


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
