"""Small checkpoints like those on the Hub. Their codes are made and decoded here, in plain torch."""

import json
import re
import tempfile
from pathlib import Path

import pytest

from tests.integrations.tiny_transformers import torch

ql, nn = pytest.importorskip("qlayers.torch"), torch.nn
safetensors = pytest.importorskip("safetensors.torch")

FP8 = torch.float8_e4m3fn
IDS = torch.arange(3, 27).reshape(2, 12)
SMALL = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}


# Encoders. Each takes a float [N, K], and gives the stored tensors and the matrix that they mean.


def words(fields, bits):
    """Packs the last axis into int32, lowest field first."""
    per = 32 // bits
    packed = (fields.long().unflatten(-1, (-1, per)) << bits * torch.arange(per)).sum(-1)
    return torch.where(packed >= 2**31, packed - 2**32, packed).int()


def integers(w, bits, group, dtype=torch.float16):
    groups, half = w.unflatten(1, (-1, group)), 2 ** (bits - 1)
    scales = (groups.abs().amax(-1) / (half - 1)).clamp(min=1e-4).to(dtype)
    codes = (groups / scales.float()[..., None]).round().clamp(-half, half - 1)
    return (codes + half).flatten(1), scales, (codes * scales.float()[..., None]).flatten(1)


def gptq(w, bits=4, group=128):
    codes, scales, meant = integers(w, bits, group)
    zeros = words(torch.full(scales.T.shape, 2 ** (bits - 1) - 1), bits)
    g_idx = (torch.arange(w.shape[1]) // group).int()
    return {"qweight": words(codes, bits).T, "qzeros": zeros, "scales": scales.T, "g_idx": g_idx}, meant


def awq(w):
    codes, scales, meant = integers(w, 4, 128)
    mixed = codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)
    zeros = words(torch.full(scales.T.shape, 8), 4)
    return {"qweight": words(mixed, 4), "qzeros": zeros, "scales": scales.T}, meant


def packed_int(w, bits=4, group=32):
    codes, scales, meant = integers(w, bits, group, torch.bfloat16)
    shape = torch.tensor(w.shape, dtype=torch.int32)
    return {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": shape}, meant


def block_fp8(w, factor=None):
    """With a factor, each scale is that number times a power of two."""
    n, k = w.shape
    padded = nn.functional.pad(w, (0, -k % 128, 0, -n % 128))
    scales = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3)) / 448
    scales = scales if factor is None else factor * 2 ** scales.log2().ceil()
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
    codes = (w / spread).clamp(-448, 448).to(FP8)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def tensor_fp8(w, weight_scale="weight_scale", input_scale="input_scale", dtype=torch.float32):
    scale = (w.abs().max() / 448).to(dtype)
    codes = (w / scale.float()).clamp(-448, 448).to(FP8)
    stored = {"weight": codes, weight_scale: scale, input_scale: torch.tensor(2.0**-5, dtype=dtype)}
    return stored, codes.float() * scale.float()


def nvfp4(w):
    levels, groups = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), w.unflatten(1, (-1, 16))
    outer = w.abs().max() / 2688
    scales = (groups.abs().amax(-1) / 6 / outer).clamp(2**-6, 448).to(FP8)
    step = scales.float()[..., None] * outer
    index = ((groups / step).abs()[..., None] - levels).abs().argmin(-1)
    codes = (index + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    stored = {"weight": codes[:, 0::2] | codes[:, 1::2] << 4, "weight_scale": scales, "weight_scale_2": outer}
    return stored, (levels[index] * groups.sign() * step).flatten(1)


def compressed(targets=("Linear",), ignore=("lm_head",), bits=4, group=32, **more):
    weights = {"type": "int", "num_bits": bits, "strategy": "group", "group_size": group, "symmetric": True}
    groups = {"group_0": {"targets": list(targets), "weights": weights, "input_activations": None}}
    return {
        "quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed",
        "config_groups": groups, "ignore": list(ignore), "kv_cache_scheme": None, **more,
    }  # fmt: skip


# Models and folders.


def tiny(name, **options):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    nested = "text_config" in options
    return kind(kind.config_class(**(options if nested else SMALL | options))).eval()


def published(model):
    """Its tensors under the names that transformers writes, which are those of the files on the Hub."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {
            name: t.clone() for name, t in safetensors.load_file(Path(folder, "model.safetensors")).items()
        }


def encode(floats, rules):
    """Gives the stored tensors, and the floats that they mean. The first pattern that fits a layer counts."""
    stored, meant = {}, dict(floats)
    for name, tensor in floats.items():
        path, _, last = name.rpartition(".")
        encoder = next((f for pattern, f in rules.items() if re.search(pattern, path)), None)
        if encoder and last == "weight" and tensor.ndim == 2:
            parts, meant[name] = encoder(tensor.float())
            stored |= {f"{path}.{part}": value for part, value in parts.items()}
        else:
            stored[name] = tensor
    return stored, meant


def write(folder, model, tensors, quantization=None, side_files=None):
    config = json.loads(model.config.to_json_string()) if hasattr(model, "config") else {}
    config |= {"quantization_config": quantization} if quantization else {}
    for name, content in {"config.json": config, **(side_files or {})}.items():
        Path(folder, name).write_text(json.dumps(content))
    tensors = {name: t.contiguous().clone() for name, t in tensors.items()}
    safetensors.save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})


def load(model, stored, quantization, side_files=None, dtype=torch.float32):
    with tempfile.TemporaryDirectory() as folder:
        write(folder, model, stored, quantization, side_files)
        with torch.device("meta"):
            empty = type(model)._from_config(model.config_class.from_pretrained(folder), dtype=dtype)
        return ql.load_checkpoint(empty, folder, device="cpu").eval()


def reference(model, meant, dtype=torch.float32):
    with tempfile.TemporaryDirectory() as folder:
        write(folder, model, meant)
        loaded, report = type(model).from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"], f"the case itself is wrong: {report}"
    return loaded.eval()


def assert_near(got, want, bound, what="the result"):
    error = ((got.double() - want.double()).norm() / want.double().norm()).item()
    assert error <= bound, f"{what} is off by {error:.3g} of its norm; at most {bound} is right"


def assert_same_model(got, want, bound=1e-4):
    """Linears must hold the very weights. `bound` is for logits: 0.1 where activations are quantized."""
    layers = {path: m for path, m in got.named_modules() if isinstance(m, (ql.Linear, ql.FusedMoE))}
    assert layers, "no layer is quantized"
    for path, layer in layers.items():
        if isinstance(layer, ql.Linear):
            assert_near(layer.dequantized_weight(), want.get_submodule(path).weight, 1e-6, path)
    with torch.no_grad():
        assert_near(got(input_ids=IDS).logits, want(input_ids=IDS).logits, bound, "the logits")


def check(model, rules, quantization, bound=1e-4, extra=None, side_files=None, floats=None):
    stored, meant = encode(floats or published(model), rules)
    want = reference(model, meant)
    assert_same_model(load(model, stored | (extra or {}), quantization, side_files), want, bound)


def deepseek(**options):
    return tiny(
        "DeepseekV3ForCausalLM", num_key_value_heads=4, moe_intermediate_size=128, n_routed_experts=4,
        num_experts_per_tok=4, n_group=1, topk_group=1, first_k_dense_replace=0, q_lora_rank=128,
        kv_lora_rank=128, qk_rope_head_dim=16, qk_nope_head_dim=16, v_head_dim=32, **options,
    )  # fmt: skip


def qwen3_moe():
    return tiny("Qwen3MoeForCausalLM", moe_intermediate_size=128, num_experts=8, num_experts_per_tok=2)


def minimax():
    return tiny(
        "MiniMaxM2ForCausalLM", intermediate_size=128, head_dim=32, num_local_experts=4, num_experts_per_tok=4
    )
