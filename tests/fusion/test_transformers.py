"""`fuse` on transformers' models, with peft and the compilers."""

import copy
from importlib import import_module

import pytest

from tests.integrations.architectures import ARCHITECTURES, build, logits
from tests.integrations.tiny_transformers import TOKENS, assert_near, contents, tiny, torch

QUICK = "Gemma2ForCausalLM", "T5ForConditionalGeneration", "WhisperForConditionalGeneration"


@pytest.fixture
def models(torch_cpu):
    plain = torch_cpu.ql.quantize_model(tiny(num_key_value_heads=2, use_cache=False), "wint4", "lm_head")
    return torch_cpu.ql.fuse(copy.deepcopy(plain)), plain


@pytest.mark.filterwarnings("ignore:fuse leaves")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.full] * (n not in QUICK)) for n in ARCHITECTURES]
)
def test_any_architecture_computes_the_same(torch_cpu, name):
    model = torch_cpu.ql.quantize_model(build(name), "wint4")
    expected, state = logits(model), contents(model)
    assert_near(logits(torch_cpu.ql.fuse(model)), expected)
    assert contents(model) == state


def test_it_generates_and_saves(torch_cpu, models, tmp_path):
    fused, plain = models
    assert torch.equal(*(model.generate(TOKENS, max_new_tokens=4, use_cache=True) for model in models))
    assert (fused.num_parameters(), fused.get_memory_footprint()) == (
        plain.num_parameters(),
        plain.get_memory_footprint(),
    )
    fused.save_pretrained(tmp_path)
    assert contents(torch_cpu.ql.from_pretrained(tmp_path)) == contents(plain)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(*(model(TOKENS).logits.float() for model in models), 0.02)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_block_has_four_products(torch_cpu, models, device):
    fused, plain = torch_cpu.ql.fuse(copy.deepcopy(models[1]).to(device)), models[1].to(device)
    ops = []
    torch.compiler.reset()  # After other lengths, Dynamo would leave the number of tokens unbounded.

    def noting(graph, inputs):
        ops.extend(name for node in graph.graph.nodes if (name := str(node.target)).startswith("qlayers"))
        return graph

    backend = import_module("torch._dynamo.backends.common").aot_autograd(fw_compiler=noting)

    with torch.no_grad():
        compiled, tokens = torch.compile(fused, fullgraph=True, backend=backend), TOKENS.to(device)
        assert_near(compiled(tokens).logits, plain(tokens).logits)
    last = (
        "residual_linear" if device == "cuda" and torch.cuda.get_device_capability() == (9, 0) else "linear"
    )
    assert [name.split(".")[1] for name in ops] == ["linear", last, "gated_linear", last] * 2


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.full)])
def test_it_exports(models, strict):
    with torch.no_grad():
        program = torch.export.export(models[0], (TOKENS,), strict=strict)
        assert_near(program.module()(TOKENS).logits, models[1](TOKENS).logits)


@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_train_and_merge(models, use_dora):
    peft, adapted = pytest.importorskip("peft"), []
    for model in models:
        torch.manual_seed(1)
        targets = ["k_proj", "up_proj"]
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, use_dora=use_dora)
        adapted.append(peft.get_peft_model(model, config).eval())
        adapted[-1](TOKENS, labels=TOKENS).loss.backward()
    assert_near(*(torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad]) for m in adapted))
    assert_near(*(model.merge_and_unload()(TOKENS).logits for model in adapted))


def test_offloading_and_recording(torch_cpu, models, tmp_path):
    import qlayers

    for name, model in zip("ab", models, strict=True):
        with torch_cpu.ql.record(model, tmp_path / name):
            model(TOKENS)
    qlayers.assert_parity(tmp_path / "a", tmp_path / "b")
    pytest.importorskip("accelerate").cpu_offload(models[0], "cpu")
    assert_near(*(model(TOKENS).logits for model in models))
