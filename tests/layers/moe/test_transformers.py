"""Against transformers' own blocks and models, on random weights."""

import copy
import json
import pickle

import numpy as np
import pytest

from tests.checkpoints.files import read, write
from tests.kits import same_bytes

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:.*(has no place|stays float|matches no)")

SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "intermediate_size": 32}
MODELS = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 96, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32, "intermediate_size": 64},
    "deepseek_v3": {"n_routed_experts": 8, "moe_intermediate_size": 32, "n_group": 4, "topk_group": 2}
    | {"first_k_dense_replace": 0, "q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16},
}
PROMPT = torch.tensor([[3, 9, 27, 17, 51, 25, 11]])


def build(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


def random_model(kind, **changes):
    torch.manual_seed(0)
    model = build(kind, **changes)
    for name, tensor in model.state_dict().items():
        if "norm" not in name:
            tensor.normal_(0, 4 if "proj_bias" in name else 0.15)  # gpt-oss's reach its limit
    return model


def experts_of(model):
    return model.model.layers[0].mlp.experts


def plain_experts(module):
    """`[E, N, K]` with gate first, and biases."""
    if not module.is_transposed:
        return module.gate_up_proj, module.down_proj, {}
    w13, bias = (
        torch.cat([t[:, ::2], t[:, 1::2]], 1) for t in (module.gate_up_proj.mT, module.gate_up_proj_bias)
    )
    return w13, module.down_proj.mT, {"w13_bias": bias, "w2_bias": module.down_proj_bias}


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-5 * float(expected.detach().abs().max()))


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
@torch.no_grad()
def test_unquantized_matches_their_blocks(kit, kind):
    block, x = random_model(kind).model.layers[0].mlp, torch.randn(1, 40, 64)
    w13, w2, options = plain_experts(block.experts)
    router = block.router if kind == "gpt_oss" else block.gate
    logits, expected = router(x[0])[0], block(x)[0].reshape(40, 64)
    if kind == "deepseek_v3":
        options["e_score_correction_bias"] = router.e_score_correction_bias
    options = {name: kit.tensor(tensor.numpy()) for name, tensor in options.items()}
    if kind == "gpt_oss":
        options["activation"] = "swigluoai"
    elif kind == "deepseek_v3":
        options |= {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5, "use_grouped_topk": True}
        options |= {"num_expert_group": 4, "topk_group": 2, "shared_experts": kit.Module()}
        shared = kit.tensor(block.shared_experts(x[0]).numpy())
        options["shared_experts"].forward = lambda _: shared
    w13, w2 = (kit.tensor((w.mT if kit.framework.transposed else w).detach().numpy()) for w in (w13, w2))
    layer = kit.ql.FusedMoE.from_float(w13, w2, 2, **options)
    assert_close(
        torch.from_numpy(kit.array(layer(*map(kit.tensor, (x[0].numpy(), logits.numpy()))))), expected
    )


@pytest.mark.parametrize("kind", MODELS)
def test_quantized_models_generate_and_round_trip(torch_cpu, tmp_path, kind):
    ql, model, twin = torch_cpu.ql, random_model(kind), random_model(kind)
    ql.quantize_model(
        model, "wint8", skip="lm_head", overrides={"experts": ql.get_config("wint4", group_size=32)}
    )
    ql.quantize_model(twin, "wint8", skip=["lm_head", "experts"])
    layer, floats = experts_of(model), experts_of(twin)
    assert isinstance(layer, ql.FusedMoE) and layer.quant_config.name == "wint4" and not layer.training
    # The twin's own experts get the values that quantizing each float row leaves.
    for tensor in floats.gate_up_proj.data, floats.down_proj.data:
        for matrix in tensor.mT if floats.is_transposed else tensor:
            matrix.copy_(ql.quantize(matrix, layer.quant_config).dequantize())
    logits = model(PROMPT).logits
    assert_close(logits, twin(PROMPT).logits)
    tokens = [m.generate(PROMPT, max_new_tokens=4, do_sample=False) for m in (model, twin)]
    assert torch.equal(*tokens)

    ql.save_checkpoint(model, tmp_path)
    first = "block_sparse_moe.experts.0.w1" if kind == "mixtral" else "mlp.experts.0.gate_proj"
    assert f"model.layers.0.{first}.weight_scale" in read(tmp_path / "model.safetensors")
    with torch.device("meta"):
        hollow = build(kind)
    for target in build(kind), hollow, hollow:
        assert torch.equal(ql.load_checkpoint(target, tmp_path)(PROMPT).logits, logits)
    assert same_bytes(torch_cpu.state(pickle.loads(pickle.dumps(layer))), torch_cpu.state(layer))


@pytest.mark.parametrize("kind", MODELS)
def test_their_float_checkpoints_load(torch_cpu, tmp_path, kind):
    """Mixtral's have names of their own, and gpt-oss's are fused, transposed and interleaved."""
    ql, model = torch_cpu.ql, random_model(kind)
    model.save_pretrained(tmp_path)
    with torch.device("meta"):
        hollow = build(kind)
    for target in build(kind), hollow:
        assert same_bytes(torch_cpu.state(ql.load_checkpoint(target, tmp_path)), torch_cpu.state(model))
    only = {"experts": "mxfp4"}
    target = ql.load_checkpoint(ql.quantize_model(build(kind), None, overrides=only), tmp_path)
    assert same_bytes(
        torch_cpu.state(target), torch_cpu.state(ql.quantize_model(model, None, overrides=only))
    )


def test_gpt_oss_blocks_match_their_decoder(torch_cpu, paddle_cpu, rng, tmp_path):
    from transformers.integrations.mxfp4 import _convert_moe_packed_tensors as decode

    model, path = random_model("gpt_oss"), "model.layers.0.mlp.experts"
    tensors, floats = torch_cpu.state(model), experts_of(model)
    for name, n in ("gate_up_proj", 128), ("down_proj", 64):
        blocks, scales = (
            rng.integers(0, 256, (4, n, 2, 16), np.uint8),
            rng.integers(120, 125, (4, n, 2), np.uint8),
        )
        tensors |= {f"{path}.{name}_blocks": blocks, f"{path}.{name}_scales": scales}
        del tensors[f"{path}.{name}"]
        getattr(floats, name).data = decode(*map(torch.from_numpy, (blocks, scales)), dtype=torch.float32)
    write(tmp_path, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, tensors)
    loaded = torch_cpu.ql.load_checkpoint(build("gpt_oss"), tmp_path)
    w13, w2, biases = plain_experts(floats)
    assert all(map(torch.equal, experts_of(loaded).dequantized_weights(), (w13, w2)))
    assert_close(loaded(PROMPT).logits, model(PROMPT).logits)

    own = {name.replace(path, "experts"): tensor for name, tensor in tensors.items() if path in name}
    write(tmp_path, json.loads((tmp_path / "config.json").read_text())["quantization_config"], own)
    holder, place = paddle_cpu.Module(), {"tp_rank": 1, "tp_size": 4, "ep_rank": 1, "ep_size": 2}
    holder.experts = paddle_cpu.ql.FusedMoE(4, 2, 64, 64, has_bias=True, activation="swigluoai", **place)
    first, second = paddle_cpu.ql.load_checkpoint(holder, tmp_path).experts.dequantized_weights()
    rows = [*range(16, 32), *range(80, 96)]
    assert np.array_equal(first.numpy(), w13[2:, rows].mT.detach().numpy())
    assert np.array_equal(second.numpy(), w2[2:, :, 16:32].mT.detach().numpy())
    assert np.array_equal(holder.experts.w13_bias.numpy(), biases["w13_bias"][2:, rows].detach().numpy())

    own["experts.down_proj_scales"][3, 5, 0] = 255
    with pytest.raises(ValueError, match="down_proj_scales holds NaN"):
        paddle_cpu.ql.load_checkpoint(holder, write(tmp_path, {"quant_method": "mxfp4"}, own))


@pytest.mark.parametrize(("name", "found"), [("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh")])
def test_other_gates_are_recognized(torch_cpu, name, found):
    model = torch_cpu.ql.quantize_model(random_model("mixtral", hidden_act=name), "wint8")
    assert experts_of(model).activation == found


def test_unknown_experts_stay_float_with_a_warning(torch_cpu):
    ql, hooked, own = torch_cpu.ql, random_model("gpt_oss"), random_model("gpt_oss")
    experts_of(hooked).register_forward_hook(lambda *_: None)
    experts_of(own).__class__ = type("OwnExperts", (type(experts_of(own)),), {"forward": lambda *_: None})
    for model, reason in (hooked, "it has hooks"), (own, "OwnExperts"):
        with pytest.warns(UserWarning, match=f"mlp.experts stays float because {reason}"):
            assert not isinstance(experts_of(ql.quantize_model(model, "wint8")), ql.FusedMoE)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_with_another_gate_become_linears(torch_cpu, kind):
    floats = random_model(kind, hidden_act="relu")
    experts_of(floats).alpha = 1.5
    model = torch_cpu.ql.quantize_model(copy.deepcopy(floats), None, overrides={"experts": "wint4"})
    for name in "gate_up_proj", "down_proj":
        matrices = [expert.get_submodule(name) for expert in map(experts_of(model).get_submodule, "0123")]
        stack = torch.stack([layer.dequantized_weight() for layer in matrices])
        getattr(experts_of(floats), name).data = stack.mT.contiguous() if kind == "gpt_oss" else stack
    tokens = torch.arange(3, 15)[None]
    torch.testing.assert_close(model(tokens).logits, floats(tokens).logits, rtol=0, atol=1e-4)


def test_a_bad_expert_leaves_the_model_as_it_was(torch_cpu):
    model = random_model("mixtral", num_hidden_layers=2)
    model.model.layers[1].mlp.experts.down_proj.data[2, 0, 0] = torch.inf
    before = torch_cpu.state(model)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.down_proj holds NaN or inf"):
        torch_cpu.ql.quantize_model(model, "wint8")
    assert same_bytes(torch_cpu.state(model), before)
