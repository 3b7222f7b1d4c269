"""Models built on the meta device or under LazyGuard, and the memory that loading them takes."""

import json
import platform

import numpy as np
import pytest

from tests.benchmarks.loading import without_memory
from tests.checkpoints.files import GPTQ, gptq, holder, weight_of, write
from tests.checks import assert_layer, run_python
from tests.kits import random, same_bytes


def build(kit):
    model = holder(kit, **{name: kit.nn.Linear(64, 8) for name in "abc"}, norm=kit.nn.LayerNorm(64))
    model.embedding, model.tied = kit.nn.Embedding(10, 64), kit.nn.Linear(64, 8)
    model.tied.weight = model.c.weight
    return model


def files(rng):
    (a, expected), b = gptq(rng, "a", 8, 64), gptq(rng, "b", 8, 64)[0]
    shapes = {"c.weight": (8, 64), "norm.weight": 64, "norm.bias": 64, "embedding.weight": (10, 64)}
    shapes |= {f"{path}.bias": 8 for path in ("a", "b", "c", "tied")}
    return a | b | {name: random(rng, shape, "bfloat16") for name, shape in shapes.items()}, expected


def test_it_loads_as_a_real_model_does(kit, rng, tmp_path):
    tensors, expected = files(rng)
    with without_memory(kit.lib):
        model = build(kit)
    real = kit.ql.load_checkpoint(build(kit), write(tmp_path, GPTQ, tensors), device=kit.device)
    kit.ql.load_checkpoint(model, tmp_path, device=kit.device)
    assert same_bytes(kit.state(model), kit.state(real))
    assert model.tied.weight is model.c.weight
    devices = {kit.framework.device(p) for m in (model, real) for p in m.parameters()}
    assert devices == {kit.framework.named_device(kit.device)}
    np.testing.assert_array_equal(weight_of(kit, model.a), expected)
    assert_layer(kit, model.a, random(rng, (2, 64)))


def test_initializing_afterwards_keeps_what_was_loaded(paddle_cpu, rng, tmp_path):
    with without_memory(paddle_cpu.lib):
        model = build(paddle_cpu)
    before = paddle_cpu.state(paddle_cpu.ql.load_checkpoint(model, write(tmp_path, GPTQ, files(rng)[0])))
    for parameter in model.parameters():
        parameter.initialize()
    assert same_bytes(paddle_cpu.state(model), before)


def test_what_the_files_cannot_fill_is_named(torch_cpu, rng, tmp_path):
    kit = torch_cpu
    with without_memory(kit.lib):
        model = build(kit)
        model.norm.register_buffer("angles", kit.lib.ones(4), persistent=False)
        model.mask = kit.lib.ones(4)
    with pytest.raises(ValueError, match=r"no memory behind mask, norm\.angles"):
        kit.ql.load_checkpoint(model, write(tmp_path, GPTQ, files(rng)[0]))
    assert all(parameter.is_meta for parameter in model.parameters())
    with pytest.raises(ValueError, match="device must have memory"):
        kit.ql.load_checkpoint(model, tmp_path, device="meta")


def test_transformers_computes_its_buffers(torch_cpu, tmp_path):
    transformers, torch, ql = pytest.importorskip("transformers"), torch_cpu.lib, torch_cpu.ql
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    saved = ql.quantize_model(transformers.LlamaForCausalLM(config), "wint8", "lm_head")
    ql.save_checkpoint(saved, tmp_path)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    ql.load_checkpoint(model, tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    tokens = torch.arange(16)[None]
    assert torch.equal(model(tokens).logits, saved(tokens).logits)


def test_a_tensor_of_many_bands(cpu_kit, rng, tmp_path):
    kit, weight = cpu_kit, random(rng, (1100, 1000), "bfloat16")
    with without_memory(kit.lib):
        model = holder(kit, proj=kit.nn.Linear(1000, 1100))
    kit.ql.load_checkpoint(model, write(tmp_path, None, {"proj.weight": weight, "proj.bias": weight[:, 0]}))
    np.testing.assert_array_equal(kit.weight_array(model.proj.weight), weight.astype(np.float32))


def test_a_reload_unpacks_no_weight(torch_cpu, rng, tmp_path, monkeypatch):
    """On a GPU, the state dict is a second copy of the model."""
    model = torch_cpu.ql.load_checkpoint(build(torch_cpu), write(tmp_path, GPTQ, files(rng)[0]))
    monkeypatch.setattr(type(model.a._weight), "state_dict", lambda _: pytest.fail("it was unpacked"))
    torch_cpu.ql.load_checkpoint(model, tmp_path)


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc", reason="it asks Linux for the peak, and glibc for exact counts"
)
@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_the_peak_is_the_model_and_two_float_layers(name, tmp_path):
    pytest.importorskip(name)
    code = f"""
import json
from tests.benchmarks.loading import CASES, peak, return_freed_memory
return_freed_memory()
print(json.dumps({{case: peak({name!r}, case, {str(tmp_path)!r}) for case in CASES}}))
"""
    peaks = json.loads(run_python(code).splitlines()[-1])
    assert all(-0.5 < above <= 2 for above in peaks.values()), peaks


def test_a_lazy_paddle_weight_is_named_as_such(paddle_cpu):
    kit = paddle_cpu
    with kit.lib.LazyGuard():
        linear = kit.nn.Linear(8, 8)
    with pytest.raises(ValueError, match="no values, as under LazyGuard"):
        kit.ql.quantize_model(kit.nn.Sequential(linear), "wint8")
    with pytest.raises(ValueError, match="no values, as under LazyGuard"):
        kit.ql.Linear.from_float(linear, "wint8")


@pytest.mark.parametrize("names", [["embedding"], ["embedding", "head"]])
def test_a_parallel_head_stays_tied(cpu_kit, rng, tmp_path, names):
    kit, table = cpu_kit, random(rng, (8, 8))
    table = table + table.T  # a head is transposed in Paddle, and an embedding is not
    with without_memory(kit.lib):
        model = holder(kit, head=kit.ql.ReplicatedLinear(8, 8), embedding=kit.nn.Embedding(8, 8))
    model.embedding.weight = model.head.weight
    kit.ql.load_checkpoint(model, write(tmp_path, None, {f"{name}.weight": table for name in names}))
    assert model.embedding.weight is model.head.weight
    np.testing.assert_array_equal(kit.array(model.head(kit.lib.eye(8))), table)


def test_experts_take_the_scheme_of_the_files(cpu_kit, rng, tmp_path):
    kit, tensors = cpu_kit, {}
    for path in (f"moe.{expert}.{part}" for expert in (0, 1) for part in ("w1", "w2", "w3")):
        tensors |= gptq(rng, path, 64, 64)[0]
    real = holder(kit, moe=kit.ql.FusedMoE(2, 1, 64, 64))
    with without_memory(kit.lib):
        model = holder(kit, moe=kit.ql.FusedMoE(2, 1, 64, 64))
    assert {kit.framework.device(p).platform for p in model.parameters()} == {"meta"}
    for each in real, model:
        kit.ql.load_checkpoint(each, write(tmp_path, GPTQ, tensors))
    assert model.moe.quant_config and same_bytes(kit.state(model), kit.state(real))
