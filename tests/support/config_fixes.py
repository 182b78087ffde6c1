"""What `configs` cannot tell from a field's name, by configuration class."""

_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_MROPE = {"rope_scaling": _ROPE | {"mrope_section": [2, 3, 3]}}
_DEEPSTACK = {"deepstack_visual_indexes": [0]}
_ONE_TILE = {"image_grid_pinpoints": [[16, 16]]}
_QUERIES = {"num_query_tokens": 4, "image_token_index": 130}

FIXES = {
    # Hybrids whose first layers would otherwise all be of one kind.
    "BambaConfig": {"attn_layer_indices": [1]},
    "GPTNeoConfig": {"attention_types": [[["global", "local"], 1]]},
    "GraniteMoeHybridConfig": {"layer_types": ["mamba", "attention"], "position_embedding_type": "rope"},
    "JambaConfig": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "Lfm2MoeConfig": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "MllamaTextConfig": {"cross_attention_layers": [1], "rope_scaling": _ROPE},
    "RecurrentGemmaConfig": {"block_types": ["recurrent", "attention"], "use_cache": False},
    "ZambaConfig": {"num_hidden_layers": 4, "attn_layer_period": 1, "attn_layer_offset": 0},
    # Sizes that must agree with other sizes.
    "DoryConfig": {"num_hidden_layers": 3},
    "Dots3NoteTextConfig": {
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_q_lora_rank": 16,
        "swa_kv_lora_rank": 16,
        "swa_qk_nope_head_dim": 8,
        "swa_qk_rope_head_dim": 8,
        "swa_head_dim": 16,
        "swa_v_head_dim": 16,
    },
    "FalconH1Config": {"mamba_d_ssm": 128},
    "Gemma3nTextConfig": {"intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0]},
    "Gemma3Config": {"mm_tokens_per_image": 4},
    "HrmTextConfig": {"num_layers_per_stack": None, "num_hidden_layers": 1, "H_cycles": 1, "L_cycles": 2},
    "InternVLVisionConfig": {"image_size": [16, 16], "patch_size": [4, 4], "use_qk_norm": True},
    "Kolibri1_1Config": {"index_num_heads": 2, "mlp_only_layers": [0]},
    "Mamba2Config": {"num_heads": 8},
    "MllamaVisionConfig": {"intermediate_layers_indices": [0], "vision_output_dim": 128},
    "ReformerConfig": {"is_decoder": True, "axial_pos_embds": False, "hash_seed": 0},
    "xLSTMConfig": {"qk_dim_factor": 1.0, "use_cache": False, "chunk_size": 4},
    "ZayaConfig": {"num_experts_per_tok": 1},
    # Image-text types: positions on several axes, tiles, and the tower's layers that the text reads.
    **dict.fromkeys(["Qwen2VLTextConfig", "Qwen2_5_VLTextConfig", "Qwen2_5OmniTextConfig", "Glm4vTextConfig"], _MROPE),
    **dict.fromkeys(
        ["GlmOcrTextConfig", "PaddleOCRTextConfig", "Cosmos3EdgeTextConfig", "HunYuanVLTextConfig"], _MROPE
    ),
    **dict.fromkeys(["LlavaNextConfig", "LlavaNextVideoConfig", "LlavaOnevisionConfig"], _ONE_TILE),
    **dict.fromkeys(["Blip2Config", "InstructBlipConfig"], _QUERIES),
    **dict.fromkeys(["Qwen3VLVisionConfig", "Qwen3VLMoeVisionConfig", "Qwen3OmniMoeVisionEncoderConfig"], _DEEPSTACK),
    "AriaConfig": {"projector_patch_to_query_dict": {16: 4}},
    "Ernie4_5_VLMoeTextConfig": {
        "rope_scaling": _ROPE | {"mrope_section": [3, 3, 2]},
        "moe_intermediate_size": [96, 96],
    },
    "Glm4vMoeTextConfig": {"rope_scaling": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "HunYuanVLVisionConfig": {"text_hidden_size": 64},
    "HYV4VLTextConfig": {"rope_scaling": _ROPE | {"mrope_section": [2, 1, 1]}},
    "Inkling2VisionConfig": {"text_hidden_size": 64},
    "JanusVQVAEConfig": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 16, "latent_channels": 32},
    "Kimi_K25Config": {"projection_hidden_size": 64},
    "Llama4VisionConfig": {"intermediate_size": 256},
    **{f"MiniCPM{x}Config": {"image_token_id": 130, "insert_layer_id": 0} for x in ("V4_6", "V4_7")},
    "MuseGlimmerConfig": {"out_hidden_size": 256},
    "QianfanOCRVisionConfig": {"image_size": [16, 16], "patch_size": [4, 4]},
    "Qwen2_5_VLVisionConfig": {"window_size": 8, "fullatt_block_indexes": [1]},
    "Qwen2_5OmniThinkerConfig": {"vision_start_token_id": 140},
    "Qwen3OmniMoeThinkerConfig": {"vision_start_token_id": 140},
    "Step3p7TextConfig": {"sliding_window": 5},
    "T5Gemma2EncoderConfig": {"mm_tokens_per_image": 4},
    "VipLlavaConfig": {"vision_feature_layer": [-2, -1]},
    # Defaults that do not run as they are.
    "BigBirdConfig": {"attention_type": "original_full"},
    "BltConfig": {"use_cache": False},
    "CohereCompassTextConfig": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 3, 3]}}},
    "DbrxAttentionConfig": {"rope_theta": 10000.0, "clip_qkv": 8.0},
    "Qwen4ExpTextConfig": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "T5Config": {"decoder_start_token_id": 0},
    "XmodConfig": {"default_language": "en_XX"},
}
