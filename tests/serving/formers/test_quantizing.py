"""`quantize_model` on PaddleFormers' models, and adapters on the result."""

import numpy as np
import paddle
import pytest
from paddleformers.peft import LoRAConfig, LoRAModel

import qlayers.paddle as ql
from tests.serving.formers.conftest import logits, quantized, run, stock, write
from tests.serving.models import error
from tests.serving.offline import scratch


@pytest.mark.filterwarnings("error:.*stays float")
@pytest.mark.parametrize(
    ("kind", "stacked"),
    [("qwen3moe", False), ("qwen3moe", True), ("deepseek", False), ("gptoss", True)],
)
def test_experts_are_quantized_and_routers_are_not(kind, stacked):
    model = stock(kind, write(kind, fd_fallback=stacked, all_experts=kind == "deepseek"))
    expected = logits(model)
    layers = quantized(ql.quantize_model(model, "wint8"))
    assert any(".experts" in path for path in layers)
    assert any(isinstance(layer, ql.FusedMoE) for layer in layers.values()) == stacked
    assert not any(path.endswith((".gate", ".router")) for path in layers)
    assert 0 < error(logits(model), expected) < 0.03


def with_adapters(model):
    paddle.seed(0)
    return LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=4, lora_alpha=8, dtype="float32"))


def adapters(model):
    return {name: tensor for name, tensor in model.named_parameters() if not tensor.stop_gradient}


@pytest.mark.parametrize(("kind", "stacked"), [("llama", False), ("qwen2", False), ("gptoss", True)])
def test_gradients_reach_every_adapter(kind, stacked):
    """They are those of the float model with the same rounded weights."""
    folder = write(kind, fd_fallback=stacked)
    model, twin = ql.quantize_model(stock(kind, folder), "wint4"), stock(kind, folder)
    layers, before = quantized(model), logits(model)
    for path, layer in twin.named_sublayers():
        if isinstance(layers.get(path), ql.Linear):
            layer.weight.set_value(layers[path].dequantized_weight())
        elif path in layers:
            gate_up, down = layers[path].dequantized_weights()
            layer.gate_up_proj.set_value(paddle.stack(gate_up.chunk(2, -1), -1).flatten(2))
            layer.down_proj.set_value(down)
    model, twin = with_adapters(model), with_adapters(twin)
    assert quantized(model.model) == layers and np.array_equal(logits(model), before)
    ours, theirs = adapters(model), adapters(twin)
    assert ours.keys() == theirs.keys() and all("lora_" in name for name in ours)
    for name, tensor in ours.items():
        tensor.set_value(paddle.randn(tensor.shape) / 16)
        theirs[name].set_value(tensor)
    for one in model, twin:
        run(one).square().mean().backward()
    assert all(error(ours[name].grad.numpy(), theirs[name].grad.numpy()) < 1e-3 for name in ours)


@pytest.mark.parametrize("scheme", ["wint8", "wfp8afp8"])
def test_adapters_are_saved_switched_and_never_rounded_away(scheme):
    folder, saved = write("qwen2"), str(scratch())
    base = ql.quantize_model(stock("qwen2", folder), scheme)
    before, model = logits(base), with_adapters(base)
    for tensor in adapters(model).values():
        tensor.set_value(paddle.randn(tensor.shape) / 16)
    assert error(after := logits(model), before) > 0.1
    model.save_pretrained(saved)
    again = LoRAModel.from_pretrained(ql.quantize_model(stock("qwen2", folder), scheme), saved)
    assert np.array_equal(logits(again), after)
    assert error(logits(LoRAModel.from_pretrained(stock("qwen2", folder), saved)), after) < 0.15
    with pytest.warns(UserWarning, match="stay apart"):
        model.merge()
    with pytest.raises(NotImplementedError, match="its adapter stays"):
        model.restore_original_model()
    assert np.array_equal(logits(model), after)
    model.disable_lora()
    assert np.array_equal(logits(model), before)


def test_an_adapter_on_stacked_experts_is_refused():
    model = ql.quantize_model(stock("gptoss", write("gptoss")), "wint8")
    with pytest.raises(NotImplementedError, match=r"layers\.0\.mlp\.experts is a FusedExperts"):
        LoRAModel(model, LoRAConfig(target_modules=[".*experts"]))


def test_adapters_work_on_a_fused_model():
    plain, fused = (ql.from_pretrained(write("llama"), "wint8") for _ in range(2))
    plain, fused = with_adapters(plain), with_adapters(ql.fuse(fused))
    for model in plain, fused:
        model.eval()
        for tensor in adapters(model).values():
            tensor.set_value(
                paddle.sin(paddle.arange(tensor.size, dtype="float32")).reshape(tensor.shape) / 9
            )
    assert error(logits(fused), logits(plain)) < 1e-4
    with pytest.raises(ValueError, match="LoRAModel's save_pretrained"):
        fused.model.save_pretrained(scratch())
