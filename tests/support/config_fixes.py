"""What `configs` cannot tell from a field's name, by configuration class."""

_ROPE = {"rope_type": "default", "rope_theta": 10000.0}

FIXES = {
    # Hybrids whose first layers would otherwise all be of one kind.
    "BambaConfig": {"attn_layer_indices": [1]},
    "GPTNeoConfig": {"attention_types": [[["global", "local"], 1]]},
    "GraniteMoeHybridConfig": {"layer_types": ["mamba", "attention"], "position_embedding_type": "rope"},
    "JambaConfig": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "Lfm2MoeConfig": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "MllamaTextConfig": {"cross_attention_layers": [1]},
    "RecurrentGemmaConfig": {"block_types": ["recurrent", "attention"]},
    # Sizes that must agree with other sizes.
    "DoryConfig": {"num_hidden_layers": 3},
    "FalconH1Config": {"mamba_d_ssm": 128},
    "Gemma3nTextConfig": {"intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0]},
    "Gemma3Config": {"mm_tokens_per_image": 4},
    "HrmTextConfig": {"num_layers_per_stack": None, "num_hidden_layers": 1, "H_cycles": 1, "L_cycles": 2},
    "Kolibri1_1Config": {"index_num_heads": 2, "mlp_only_layers": [0]},
    "Mamba2Config": {"num_heads": 8},
    "MllamaVisionConfig": {"intermediate_layers_indices": [0], "vision_output_dim": 128},
    "ReformerConfig": {"is_decoder": True, "axial_pos_embds": False, "hash_seed": 0},
    "xLSTMConfig": {"qk_dim_factor": 1.0},
    "ZambaConfig": {"num_hidden_layers": 4, "attn_layer_period": 1, "attn_layer_offset": 0, "layers_block_type": None},
    "ZayaConfig": {"num_experts_per_tok": 1},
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
    "XmodConfig": {"default_language": "en_XX"},
}
