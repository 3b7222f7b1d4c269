"""Adapters train on a quantized model, save, load and merge. peft needs no word of our layers."""

import copy
import warnings

import pytest

from tests.integrations.tiny_transformers import (
    TOKENS,
    Auto,
    assert_near,
    contents,
    held_exactly,
    saved,
    tiny,
    torch,
)
from tests.layers.moe.test_transformers import assert_close, experts_of, random_model

peft = pytest.importorskip("peft")
KINDS = {
    "llama": {},
    "gpt2": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}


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


@pytest.fixture
def ql(torch_cpu):
    return torch_cpu.ql


def small(kind="llama"):
    return tiny(kind, num_hidden_layers=1, num_key_value_heads=4, **KINDS[kind])


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)
    ).eval()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("kind", "use_dora"), [("llama", False), ("gpt2", True), ("qwen3_moe", False)])
def test_it_trains_saves_and_loads(ql, tmp_path, kind, use_dora):
    ql.quantize_model(small(kind).bfloat16(), "wint4", "lm_head").save_pretrained(tmp_path / "base")
    model = peft.prepare_model_for_kbit_training(ql.from_pretrained(tmp_path / "base"))
    assert {parameter.dtype for parameter in model.parameters() if parameter.numel()} == {torch.float32}
    assert_trains(model := adapted(model, use_dora=use_dora))
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(
        ql.from_pretrained(tmp_path / "base").float(), tmp_path / "adapter"
    )
    assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("use_dora", [False, True])
def test_it_computes_what_it_does_on_floats(ql, use_dora):
    floats = held_exactly(small(), "wint4")
    models = floats, ql.quantize_model(copy.deepcopy(floats), "wint4")
    models = [adapted(model, use_dora=use_dora, init_lora_weights=False) for model in models]
    for model in models:
        model(TOKENS, labels=TOKENS).loss.backward()
    assert_near(*(torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad]) for m in models))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("order", ["quantize-first", "adapt-first"])
def test_a_merge_keeps_the_adapter(ql, order, kind, use_dora, safe_merge):
    steps = (
        lambda m: ql.quantize_model(m, "wint8"),
        lambda m: adapted(m, use_dora=use_dora, init_lora_weights=False),
    )
    first, second = steps if order == "quantize-first" else steps[::-1]
    model = second(first(small(kind)))
    assert not [path for path, m in model.named_modules() if "lora_" in path and isinstance(m, ql.Linear)]
    expected = model(TOKENS).logits
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert not [
        path for path, m in merged.named_modules() if type(m) is torch.nn.Linear and path != "lm_head"
    ]
    assert_near(merged(TOKENS).logits, expected, 0.05)


@pytest.mark.parametrize("scheme", ["wfp8", "wint4"])
def test_adapters_take_the_dtype_of_the_inputs(ql, scheme):
    model, config = ql.quantize_model(small().bfloat16(), scheme), peft.LoraConfig(target_modules=["q_proj"])
    config._register_custom_module({ql.Linear: peft.tuners.lora.Linear})  # It is allowed, though needless.
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    assert {p.dtype for name, p in model.named_parameters() if "lora_" in name} == {torch.bfloat16}
    assert model(TOKENS).logits.isfinite().all()


def test_it_trains_a_mixture_of_experts(ql):
    """The adapters' gradients are those of transformers' own experts, at the quantized values."""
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


def test_unmerging_warns(ql):
    model = adapted(ql.quantize_model(small(), "wint8"), init_lora_weights=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.merge_adapter()
    with pytest.warns(UserWarning, match="does not bring back its old values"):
        model.unmerge_adapter()
