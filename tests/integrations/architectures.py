"""Tiny instances of many transformers architectures, with random weights, and inputs for them."""

from tests.integrations.tiny_transformers import held_exactly, torch, transformers

# Each config takes those of these sizes that it has a field for.
SIZES = {
    64: "hidden_size d_model n_embd embed_dim embedding_size dim projection_dim out_hidden_size "
    "word_embed_proj_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "max_position_embeddings n_positions max_target_positions pooler_hidden_size attention_hidden_size",
    128: "vocab_size intermediate_size intermediate_size_mlp ffn_dim d_ff n_inner encoder_ffn_dim "
    "decoder_ffn_dim hidden_dim moe_shared_expert_intermediate_size",
    32: "q_lora_rank kv_lora_rank",
    16: "head_dim d_kv v_head_dim image_size max_source_positions",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim patch_size num_mel_bins",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_experts_per_tok moe_k",
    1: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth "
    "n_group topk_group bos_token_id eos_token_id decoder_start_token_id",
    0: "first_k_dense_replace pad_token_id moe_layer_start_index",
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
IMAGE = 127  # the token that stands for a patch

ARCHITECTURES = {
    # Decoders
    "LlamaForCausalLM": {},
    "MistralForCausalLM": {},
    "Qwen2ForCausalLM": {},
    "Qwen3ForCausalLM": {},
    "Gemma2ForCausalLM": {},
    "Gemma3ForCausalLM": {},
    "Phi3ForCausalLM": {},
    "CohereForCausalLM": {},
    "Olmo2ForCausalLM": {},
    "OPTForCausalLM": {},
    "GPT2LMHeadModel": {},
    "OpenAIGPTLMHeadModel": {},
    "GPTBigCodeForCausalLM": {},
    "GPTJForCausalLM": {},
    "GPTNeoXForCausalLM": {},
    "FalconForCausalLM": {},
    "BloomForCausalLM": {},
    "MptForCausalLM": {},
    # Mixtures of experts
    "MixtralForCausalLM": {},
    "Qwen2MoeForCausalLM": {},
    "Qwen3MoeForCausalLM": {},
    "OlmoeForCausalLM": {},
    "DeepseekV3ForCausalLM": {"head_dim": 8},
    "GptOssForCausalLM": {},
    "PhimoeForCausalLM": {},
    "MiniMaxM2ForCausalLM": {},
    "Ernie4_5_MoeForCausalLM": {},
    "Llama4ForCausalLM": {},
    "GraniteMoeForCausalLM": {},
    "JetMoeForCausalLM": {"kv_channels": 16, "num_key_value_heads": 2},
    "AriaTextForCausalLM": {},
    "DbrxForCausalLM": {
        "attn_config": {"kv_n_heads": 4, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 128, "moe_num_experts": 4},
    },
    # State-space and recurrent
    "MambaForCausalLM": {},
    "Mamba2ForCausalLM": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "FalconMambaForCausalLM": {},
    "JambaForCausalLM": {
        **{"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1},
        "use_mamba_kernels": False,
    },
    "BambaForCausalLM": {**MAMBA, "num_hidden_layers": 2, "attn_layer_indices": [1]},
    "NemotronHForCausalLM": {
        "layers_block_type": ["mamba", "attention", "moe"],
        **{"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 8, "chunk_size": 8},
    },
    "RwkvForCausalLM": {"num_hidden_layers": 2},
    # Encoders, and encoders with decoders
    "BertForMaskedLM": {},
    "ModernBertForMaskedLM": {"cls_token_id": 1, "sep_token_id": 1},
    "T5ForConditionalGeneration": {},
    "BartForConditionalGeneration": {},
    "SwitchTransformersForConditionalGeneration": {
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
    },
    # Vision and language
    "ViTForImageClassification": {},
    "CLIPModel": {},
    "SiglipModel": {},
    "LlavaForConditionalGeneration": {"image_token_index": IMAGE, "vision_feature_layer": -1},
    "Qwen2_5_VLForConditionalGeneration": {"text_config": MROPE},
    "Qwen3VLMoeForConditionalGeneration": {
        "text_config": MROPE,
        "vision_config": {"deepstack_visual_indexes": [], "num_position_embeddings": 4},
    },
    # Audio
    "WhisperForConditionalGeneration": {},
    "Wav2Vec2ForCTC": {
        "conv_dim": [32],
        "conv_stride": [5],
        "conv_kernel": [10],
        "num_conv_pos_embeddings": 16,
    },
    "WavLMModel": {"conv_dim": [32], "conv_stride": [5], "conv_kernel": [10], "num_conv_pos_embeddings": 16},
}


def small(config, options):
    """The options that make this config, and those inside it, tiny."""
    fields = config.to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in fields}
    for name in ("text_config", "vision_config"):
        if name in fields:
            sizes[name] = small(inner := getattr(config, name), options.get(name, {}))
            sizes[name]["model_type"] = inner.model_type
    return sizes | {
        name: value for name, value in options.items() if name not in ("text_config", "vision_config")
    }


def initialized(name):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(kind.config_class(**small(kind.config_class(), ARCHITECTURES[name])))


def build(name, scheme="wint4"):
    return held_exactly(initialized(name), scheme)


def inputs(model):
    random, kind = torch.Generator().manual_seed(0), model.config.model_type
    ids = torch.randint(3, 100, (2, 8), generator=random)
    shapes = {"pixel_values": (2, 3, 16, 16), "input_features": (2, 8, 32), "input_values": (2, 80)}
    names = [model.main_input_name, *["pixel_values"] * (kind in ("clip", "siglip", "llava"))]
    given = {name: torch.randn(shapes[name], generator=random) if name in shapes else ids for name in names}
    if kind == "llava":
        ids[:, :4] = IMAGE
    return given | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})


def logits(model):
    with torch.no_grad():
        return model(**inputs(model))[0]
