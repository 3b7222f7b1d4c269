"""Checkpoints as their writers publish them load into transformers' models, and mean the same numbers."""

import json
import re

import pytest

from tests.checkpoints.published import (
    AWQ,
    BLOCK_FP8,
    GPTQ,
    IDS,
    SMALL,
    assert_near,
    assert_same_model,
    awq,
    block_fp8,
    check,
    compressed,
    deepseek,
    encode,
    gptq,
    integers,
    load,
    minimax,
    nvfp4,
    packed_int,
    published,
    ql,
    qwen3_moe,
    reference,
    safetensors,
    tensor_fp8,
    tiny,
    torch,
    words,
)
from tests.integrations import architectures

pytestmark = pytest.mark.filterwarnings("ignore:.*(KV cache|cannot run quantized)", "error:.*no place for")


def test_minimax_fmt_spelling():
    """MiniMax-M2's published config spells E4M3 as torch does."""
    skipped = ["gate", "e_score_correction_bias", "lm_head"]
    config = BLOCK_FP8 | {"fmt": "float8_e4m3fn", "modules_to_not_convert": skipped}
    check(minimax(), {r"_proj$|\.w[123]$": block_fp8}, config, 0.1)


def test_devstral_scale_names():
    """FP8 per tensor, with the names that transformers gives the scales."""
    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    rules = {"_proj$": lambda w: tensor_fp8(w, "weight_scale_inv", "activation_scale", torch.bfloat16)}
    check(tiny("Ministral3ForCausalLM", head_dim=32), rules, config, 0.1)


def test_dense_sparsity_note():
    """A `sparsity_config` of format "dense" changes no tensor."""
    note = {
        "format": "dense", "global_sparsity": 0.15, "sparsity_structure": "unstructured",
        "targets": ["model.layers.0.self_attn.q_proj"], "ignore": ["lm_head"],
    }  # fmt: skip
    check(tiny("LlamaForCausalLM"), {"_proj$": packed_int}, compressed(sparsity_config=note))


def test_gptq_dynamic_skips():
    """The `dynamic` of Qwen3.5's published GPTQ-Int4 configs only says which layers are float."""
    keys = (
        "lm_head",
        "model.language_model.embed_tokens",
        "-:.*attn.*",
        "-:.*shared_expert.*",
        "-:.*mtp.*",
        "-:.*visual.*",
    )
    config = GPTQ | {"dynamic": {key: {} for key in keys}, "modules_to_not_convert": []}
    check(qwen3_moe(), {r"\.experts\.": gptq}, config)


def test_modelopt_mixed_precision():
    """An algorithm for each layer."""
    layers = {"model.layers.0.self_attn.o_proj": {"quant_algo": "FP8"}}
    for name in "gate", "up", "down":
        layers[f"model.layers.0.mlp.{name}_proj"] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    options = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None, "quantized_layers": layers}
    side = {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": options}}
    check(tiny("LlamaForCausalLM"), {"o_proj": tensor_fp8, r"mlp\.": nvfp4}, None, 0.1, side_files=side)


def test_kv_cache_scales():
    """A float cache needs no scales, so the weights should load."""
    options = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    side = {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": options}}
    extra = {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.tensor(0.05) for x in "kv"}
    check(tiny("LlamaForCausalLM"), {"_proj$": tensor_fp8}, None, 0.1, extra, side)


def test_auto_round():
    """GPTQ's tensors under auto-round's name, with options for some layers."""
    extra = {
        "model.layers.0.self_attn.o_proj": {"bits": 16, "data_type": "float"},
        "model.layers.0.mlp.down_proj": {"bits": 8},
    }
    config = {
        "quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "bits": 4,
        "group_size": 128, "sym": True, "data_type": "int", "extra_config": extra,
    }  # fmt: skip

    def packed(w, bits=4):
        stored, meant = gptq(w, bits)
        return {name: t for name, t in stored.items() if name != "g_idx"}, meant

    check(
        tiny("LlamaForCausalLM"),
        {"o_proj": None, "down_proj": lambda w: packed(w, 8), "_proj$": packed},
        config,
    )


def qwen25_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 128,
        "patch_size": 2,
    }
    return tiny(
        "Qwen2_5_VLForConditionalGeneration",
        text_config=SMALL | {"rope_parameters": rope},
        vision_config=vision,
    )


def test_vl_published_names():
    """The files say `model.layers` and `visual`; the model has other prefixes."""
    check(qwen25_vl(), {r"layers\..*_proj$": awq}, AWQ | {"modules_to_not_convert": ["visual"]})


def test_quantized_router():
    """A GPTQ Qwen3-MoE whose router was quantized with the rest."""
    check(qwen3_moe(), {r"_proj$|mlp\.gate$": gptq}, GPTQ)


def test_quantized_embedding():
    """compressed-tensors packs the embedding too."""
    config = compressed(targets=["Linear", "re:.*embed_tokens$"], bits=8)
    check(tiny("LlamaForCausalLM"), {"_proj$|embed_tokens": lambda w: packed_int(w, 8)}, config)


def llama4():
    return tiny(
        "Llama4ForCausalLM",
        intermediate_size=128,
        intermediate_size_mlp=256,
        head_dim=32,
        num_local_experts=4,
    )


def test_llama4_experts_one_by_one():
    """Quantizers split Llama 4's stacked experts into linears, and save those."""
    model = llama4()
    floats, path = dict(model.state_dict()), "model.layers.0.feed_forward.experts"
    gate, up = floats.pop(f"{path}.gate_up_proj").mT.chunk(2, 1)
    matrices = {"gate_proj": gate, "up_proj": up, "down_proj": floats.pop(f"{path}.down_proj").mT}
    floats |= {f"{path}.{e}.{name}.weight": stack[e] for name, stack in matrices.items() for e in range(4)}
    stored, meant = encode(floats, {r"\.experts\.": packed_int})
    gate, up, down = (
        torch.stack([meant.pop(f"{path}.{e}.{n}.weight").T for e in range(4)]) for n in matrices
    )
    model.load_state_dict(
        meant | {f"{path}.gate_up_proj": torch.cat([gate, up], 2), f"{path}.down_proj": down}
    )
    config = compressed(ignore=["lm_head", "re:.*self_attn", "re:.*router", "re:.*shared_expert"])
    assert_same_model(load(model, stored, config), model)


def qwen3_vl_moe():
    text = SMALL | {
        "hidden_size": 384,
        "head_dim": 32,
        "moe_intermediate_size": 128,
        "num_experts": 4,
        "num_experts_per_tok": 4,
    }
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 384,
        "patch_size": 2,
    }
    vision["deepstack_visual_indexes"] = []
    return tiny("Qwen3VLMoeForConditionalGeneration", text_config=text, vision_config=vision)


def test_stacked_fp8_experts():
    """Qwen3-VL's FP8 [E, K, N] experts."""
    model = qwen3_vl_moe()
    stored, meant = encode(dict(model.state_dict()), {r"self_attn\..*_proj$": block_fp8})
    for name in [name for name in stored if ".experts." in name]:
        parts, values = zip(*(block_fp8(matrix.T) for matrix in stored[name]), strict=True)
        meant[name] = torch.stack(values).mT
        stored[name] = torch.stack([part["weight"] for part in parts])
        stored[f"{name}_scale_inv"] = torch.stack([part["weight_scale_inv"] for part in parts])
    model.load_state_dict(meant)
    assert_same_model(load(model, stored, BLOCK_FP8), model, 0.1)


def test_symmetric_awq():
    """GPTQModel and auto-round write `zero_point: false` beside ordinary `qzeros`."""
    check(tiny("LlamaForCausalLM"), {"_proj$": awq}, AWQ | {"zero_point": False})


def test_fp8_scales_that_divide():
    """GPTQModel's FP8 says "inverse", and its `weight_scale_inv` divides."""

    def dividing(w):
        stored, meant = block_fp8(w)
        return stored | {"weight_scale_inv": 1 / stored["weight_scale_inv"]}, meant

    config = {
        "quant_method": "fp8",
        "method": "fp8",
        "bits": 8,
        "format": "float8_e4m3fn",
        "weight_scale_method": "block",
        "weight_block_size": [128, 128],
        "weight_scale_semantics": "inverse",
    }
    check(tiny("LlamaForCausalLM"), {"_proj$": dividing}, config, 0.1)


def test_a_quantized_embedding_that_the_head_is_tied_to(monkeypatch):
    monkeypatch.setattr("qlayers._checkpoints.files.tensors._BAND", 128 * 20)
    model = tiny("LlamaForCausalLM", tie_word_embeddings=True)
    config = compressed()
    config["config_groups"]["table"] = compressed(["Embedding"], bits=8)["config_groups"]["group_0"]
    with pytest.warns(UserWarning, match="floats: model.embed_tokens"):
        check(model, {"embed_tokens": lambda w: packed_int(w, 8), "_proj$": packed_int}, config)


@pytest.mark.parametrize("head", [None, gptq], ids=["float", "quantized"])
def test_a_stored_head_under_a_config_that_ties_it(head, tmp_path):
    model = tiny("LlamaForCausalLM")
    stored, meant = encode(published(model), {"_proj$": gptq, "lm_head": head})
    want = reference(model, meant)
    model.config.tie_word_embeddings = True
    assert_same_model(got := load(model, stored, GPTQ), want)
    ql.save_checkpoint(got, tmp_path)
    assert_same_model(ql.load_checkpoint(type(model)(model.config).eval(), tmp_path), want)


def test_a_config_that_names_layers_as_the_files_do():
    config = compressed([r"re:model\.layers\..*attn"])
    config["config_groups"]["mlp"] = compressed([r"re:model\.layers\..*mlp"], bits=8)["config_groups"][
        "group_0"
    ]
    rules = {r"layers\..*mlp.*_proj$": lambda w: packed_int(w, 8), r"layers\..*_proj$": packed_int}
    check(qwen25_vl(), rules, config)


def test_a_base_models_files_in_a_model_with_a_head():
    model = tiny("LlamaForCausalLM", tie_word_embeddings=True)
    floats = {name.removeprefix("model."): tensor for name, tensor in published(model).items()}
    check(model, {"_proj$": gptq}, GPTQ, floats=floats)


@pytest.mark.parametrize("fused", [None, packed_int], ids=["float", "quantized"])
def test_tensors_that_transformers_cuts_apart(fused):
    sizes = {"hidden_size": 96, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    model = tiny("Dinov2Model", use_swiglu_ffn=True, **sizes)
    stored, meant = encode(published(model), {"weights_in": fused, "query|weights_out": packed_int})
    assert any("weights_in" in name for name in stored)
    pixels = torch.randn(1, 3, 8, 8)
    got, want = load(model, stored, compressed()), reference(model, meant)
    assert sum(isinstance(module, ql.Linear) for module in got.modules()) == 2
    assert_near(got(pixels).last_hidden_state, want(pixels).last_hidden_state, 1e-4)


def test_float_experts_that_are_stored_turned():
    model = qwen3_vl_moe()
    stored, meant = encode(dict(model.state_dict()), {r"self_attn\..*_proj$": gptq})
    model.load_state_dict(meant)
    stored |= {name: tensor.mT for name, tensor in stored.items() if ".experts." in name}
    assert_same_model(load(model, stored, GPTQ), model)


@pytest.mark.parametrize("turned", [False, True])
def test_stacked_nvfp4_experts(turned):
    model = qwen3_moe()
    stored, meant = dict(model.state_dict()), dict(model.state_dict())
    for name in [name for name in stored if ".experts." in name]:
        parts, values = zip(*map(nvfp4, stored[name]), strict=True)
        meant[name] = torch.stack(values)
        for own, ending in (
            ("weight", ""),
            ("weight_scale", "_weight_scale"),
            ("weight_scale_2", "_weight_scale_2"),
        ):
            stack = torch.stack([part[own] for part in parts])
            stored[name + ending] = stack.mT if turned and stack.ndim == 3 else stack
    got = load(model, stored, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"})
    model.load_state_dict(meant)
    assert_same_model(got, model)


def act_order(w):
    order = torch.randperm(w.shape[1])
    stored, meant = gptq(w[:, order], group=32)
    codes, back = integers(w[:, order], 4, 32)[0], order.argsort()
    return stored | {"qweight": words(codes[:, back], 4).T, "g_idx": stored["g_idx"][back]}, meant[:, back]


@pytest.mark.parametrize(
    ("build", "rules"),
    [
        (minimax, {r"\.w[123]$": act_order}),
        (qwen3_moe, {r"\.3\.up_proj": lambda w: gptq(w, 8), r"\.5\.": None, "experts": gptq}),
    ],
    ids=["act-order", "mixed"],
)
def test_experts_that_share_no_scheme(tmp_path, build, rules):
    stored, meant = encode(published(model := build()), rules)
    got = load(model, stored, GPTQ)
    assert sum(isinstance(module, ql.Linear) for module in got.modules()) == sum(
        "qweight" in n for n in stored
    )
    assert got.num_parameters() == model.num_parameters()
    got.save_pretrained(tmp_path)
    with torch.no_grad():
        assert_near(logits := got(IDS).logits, reference(model, meant)(IDS).logits, 1e-4)
        for again in ql.from_pretrained(tmp_path), type(model).from_pretrained(tmp_path):
            assert torch.equal(again(IDS).logits, logits)


@pytest.mark.parametrize(
    ("rules", "config"),
    [
        ({"down": lambda w: packed_int(w, 8), "_proj$": lambda w: packed_int(w, 4, 64)}, compressed()),
        ({"_proj$": packed_int}, {"quant_method": "sparseml", "quantization_config": compressed()}),
        ({"mlp": gptq}, GPTQ | {"quant_method": "gptq_marlin", "dynamic": {"-:.*attn.*": True}}),
        (
            {"down": lambda w: gptq(w, 8), "_proj$": awq},
            GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"},
        ),
    ],
    ids=["shapes-count", "nested", "engine", "both-layouts"],
)
def test_other_labels(rules, config):
    check(tiny("LlamaForCausalLM"), rules, config)


def phimoe():
    return tiny("PhimoeForCausalLM", intermediate_size=128, num_local_experts=4)


@pytest.mark.parametrize("build", [minimax, phimoe, deepseek])
def test_saved_experts_have_the_published_names_and_transformers_reads_them(build, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = build()
    names = published(model).keys()
    ql.quantize_model(model, "wint8", skip="re:lm_head|.*router").save_pretrained(tmp_path)
    saved = safetensors.load_file(tmp_path / "model.safetensors")
    assert {name.rpartition(".")[0] for name in saved} == {name.rpartition(".")[0] for name in names}
    options = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    routers = {name.removesuffix(".weight") for name in names if name.endswith(".gate.weight")}
    assert routers and routers <= set(options["ignore"])
    with torch.no_grad():
        want = model(input_ids=IDS).logits
        assert_near(type(model).from_pretrained(tmp_path)(input_ids=IDS).logits, want, 1e-4)
        assert torch.equal(ql.load_checkpoint(build(), tmp_path)(input_ids=IDS).logits, want)


def test_float_experts_are_ignored_by_name(tmp_path):
    model = ql.quantize_model(qwen3_moe(), "wint8", skip=["experts", "lm_head"])
    ql.save_checkpoint(model, tmp_path)
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    patterns = [entry[3:] for entry in ignored if entry.startswith("re:")]
    assert any(re.match(pattern, "model.layers.0.mlp.experts.0.gate_proj") for pattern in patterns)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.full)
        for name in architectures.ARCHITECTURES
        if not re.search("GPT2|OpenAI", name)
    ],
)
def test_each_architecture_with_every_matrix_quantized(name):
    """Routers and heads too, under the names of its published files. `Conv1D`s would need turning."""

    def packed(w):
        return packed_int(w) if w.shape[1] % 32 == 0 else ({"weight": w}, w)

    model = architectures.build(name)
    stored, meant = encode(published(model), {"emb|wte|shared$|bias": None, ".": packed})
    got, want = load(model, stored, compressed()), reference(model, meant)
    assert any(isinstance(module, ql.Linear) for module in got.modules())
    assert_near(architectures.logits(got), architectures.logits(want), 1e-4)
