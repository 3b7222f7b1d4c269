"""Norms and residuals of transformers' models, taken in by `fuse`."""

import copy
import inspect

import pytest

from tests.fusion.standins import fused_in
from tests.integrations.architectures import ARCHITECTURES, build, logits
from tests.integrations.tiny_transformers import TOKENS, assert_near, contents, tiny, torch, transformers
from tests.kits import TorchKit

BLOCK = [("norm", 256), ("residual", 128), ("norm", 256), ("residual", 128)]
QUICK = "Qwen3ForCausalLM", "Gemma2ForCausalLM", "CohereForCausalLM", "GPT2LMHeadModel"
PROMPT = TOKENS[:, :3]


@pytest.fixture
def models(fusing_torch_kit):
    kit, model = fusing_torch_kit, tiny(num_key_value_heads=2)
    plain = kit.ql.quantize_model(kit.cast(model, kit.dtype).to(kit.device), "wint4", "lm_head")
    return kit.ql.fuse(copy.deepcopy(plain)), plain


def assert_alike(kit, found, expected):
    assert_near(found.float(), expected.float(), 0.02 if kit.on_gpu else 1e-4)


@pytest.mark.filterwarnings("ignore:fuse leaves")
@pytest.mark.parametrize("fusing_torch_kit", [pytest.param((TorchKit, "cpu"), id="torch")], indirect=True)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.full] * (n not in QUICK)) for n in ARCHITECTURES]
)
def test_any_architecture_computes_the_same(fusing_torch_kit, monkeypatch, name):
    monkeypatch.setattr(
        type(fusing_torch_kit.ql.Linear._modes), "surely_at_most", lambda *_: True
    )  # Its inputs have many tokens.
    model = fusing_torch_kit.ql.quantize_model(build(name), "wint4")
    expected, state = logits(model), contents(model)
    assert_near(logits(fusing_torch_kit.ql.fuse(model)), expected)
    assert contents(model) == state


@pytest.mark.filterwarnings("error:fuse leaves")
@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_llama_decodes_with_nothing_between_its_products(fusing_torch_kit, models, backend):
    kit, results = fusing_torch_kit, []
    torch._dynamo.reset()
    for model in models:
        cache, prompt = transformers.StaticCache(config=model.config, max_cache_len=8), PROMPT.to(kit.device)
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        step = torch.compile(model, fullgraph=True, backend=backend) if backend and not results else model
        fused_in(kit, model, prompt, **{name: cache})
        results.append(fused_in(kit, step, prompt[:, :1], **{name: cache}))
    (found, steps), (expected, _) = results
    assert steps == 2 * BLOCK
    assert_alike(kit, found.logits, expected.logits)


def test_what_is_asked_for_later(fusing_torch_kit, models, tmp_path):
    kit, prompt = fusing_torch_kit, PROMPT.to(fusing_torch_kit.device)
    models[0].save_pretrained(tmp_path)
    assert contents(kit.ql.from_pretrained(tmp_path)) == contents(models[1])
    state = {
        name: 2 * tensor if "norm" in name else tensor for name, tensor in models[1].state_dict().items()
    }
    for model in models:
        model.load_state_dict(state)
    (found, steps), (expected, _) = (fused_in(kit, model, prompt) for model in models)
    assert steps == 2 * BLOCK
    assert_alike(kit, found.logits, expected.logits)
    with torch.autocast(kit.device, torch.bfloat16):
        assert_near(*(fused_in(kit, model, prompt)[0].logits.float() for model in models), 0.02)
    states = (fused_in(kit, model, prompt, output_hidden_states=True)[0].hidden_states for model in models)
    assert_alike(kit, *map(torch.cat, states))


def test_it_exports(fusing_torch_kit, models):
    kit, prompt = fusing_torch_kit, PROMPT.to(fusing_torch_kit.device)
    with torch.no_grad():
        program = torch.export.export(models[0], (prompt,), {"use_cache": False})
        assert_alike(kit, program.module()(prompt, use_cache=False).logits, models[1](prompt).logits)


def test_adapters(fusing_torch_kit, models):
    kit, peft, adapted = fusing_torch_kit, pytest.importorskip("peft"), []
    for model in models:
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["k_proj", "o_proj"], init_lora_weights=False)
        adapted.append(peft.get_peft_model(model, config).eval())
    assert_alike(kit, *(fused_in(kit, model, PROMPT.to(kit.device))[0].logits for model in adapted))
