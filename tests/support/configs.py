"""Shrinks any transformers configuration, by what its fields are called.

Every model gets the same sizes, so that Triton compiles few variants of each kernel.
"""

import contextlib
import copy
import inspect

from transformers import CONFIG_MAPPING, PretrainedConfig

from tests.support.config_fixes import FIXES

HIDDEN, MLP, HEADS, KV_HEADS, HEAD, VOCABULARY, EXPERTS = 64, 96, 4, 2, 16, 160, 4
# Ids from here up are kept for special tokens, such as an image's placeholder.
FIRST_SPECIAL_TOKEN = 128
IMAGE, PATCH, MEL_BINS, AUDIO_FRAMES = 16, 4, 8, 32

_LAYER_COUNTS = "num_hidden_layers num_layers n_layer n_layers decoder_layers num_decoder_layers num_blocks depth"
_FIELDS_BY_SIZE = [
    (HIDDEN, "hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim"),
    (HIDDEN, "input_embedding_size output_embedding_size lru_width out_hidden_size projection_dim hidden_size_global"),
    (HIDDEN, "vision_output_dim projector_input_dim projector_output_dim ple_embed_dim backbone_hidden_size"),
    (HIDDEN, "shape_embed_dim pronunciation_embed_dim output_channels nemo_conv_channels ext_pw_out_channel"),
    (HIDDEN, "depthwise_separable_out_channel adapter_in_dim adapter_input_size adapter_out_dim"),
    (MLP, "intermediate_size d_ff d_inner dff dim_ff ffn_dim ffn_hidden_size feed_forward_size mlp_dim"),
    (MLP, "decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp expert_ffn_hidden_size"),
    (HEADS, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"),
    (HEADS, "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads"),
    (HEADS, "linear_num_heads linear_num_value_heads index_n_heads index_num_heads indexer_n_heads num_query_groups"),
    (
        KV_HEADS,
        "num_key_value_heads swa_num_key_value_heads linear_num_key_heads kv_n_heads num_global_key_value_heads",
    ),
    (HEAD, "head_dim d_head d_kv dim_head kv_channels attention_head_size v_head_dim swa_head_dim global_head_dim"),
    (HEAD, "linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim"),
    (HEAD, "query_pre_attn_scalar hidden_size_per_layer_input mamba_d_head mamba_head_dim"),
    (HEAD // 2, "rotary_dim qk_rope_head_dim qk_nope_head_dim"),
    (HEAD, "q_lora_rank kv_lora_rank o_lora_rank hc_lowrank adapter_rank laurel_rank router_hidden_size"),
    (8, "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size mamba_n_heads mamba_num_heads"),
    (VOCABULARY, "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (VOCABULARY, "encoder_hash_byte_group_vocab ngram_vocab_size_base shape_vocab_size pronunciation_vocab_size"),
    (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts o_groups split_ngram_parts"),
    (2, "encoder_layers num_encoder_layers num_global_layers num_layers_per_stack"),
    (1, "n_group n_groups topk_group num_expert_group first_k_dense_replace n_shared_experts"),
    (1, "n_input_layers n_recurrent_layers n_output_layers"),
    (0, "num_kv_shared_layers"),
    (128, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions"),
    (AUDIO_FRAMES // 2, "max_source_positions"),
    (MEL_BINS, "num_mel_bins"),
    (IMAGE, "image_size"),
    (PATCH, "patch_size"),
]
_SIZES = {field: size for size, fields in _FIELDS_BY_SIZE for field in fields.split()}
# Elsewhere a default of None means "derive it" or "off"; for these, some models then fail to build.
_NEEDED_IF_NONE = {"head_dim", "num_key_value_heads", "n_routed_experts", "num_experts_per_tok", "n_shared_experts"}
# Multi-head latent attention has as many key heads as query heads, and rotates only part of a head.
_LATENT_ATTENTION = {"num_key_value_heads": HEADS, "swa_num_key_value_heads": HEADS, "head_dim": HEAD // 2}


def tiny_config(model_type, keep_dropout=False, **overrides):
    """A dictionary given for a nested configuration, such as `text_config`, overrides that one's fields."""
    return _shrink(CONFIG_MAPPING[model_type](), keep_dropout, overrides)


def _shrink(default, keep_dropout, overrides):
    parameters = inspect.signature(type(default).__init__).parameters
    aliases = {alias: getattr(default, alias, None) for alias in default.attribute_map}
    defaults = {name: value for name, value in (aliases | vars(default)).items() if name in parameters}
    defaults |= {name: value for name, value in vars(default).items() if _is_token(name)}
    overrides = copy.deepcopy(FIXES.get(type(default).__name__, {})) | overrides
    fields, nested = _layer_fields(defaults, overrides), {}
    for name, value in defaults.items():
        if isinstance(value, PretrainedConfig):
            nested[name] = _shrink(value, keep_dropout, overrides.pop(name, {}))
        elif name in _SIZES or name.endswith("_intermediate_size"):
            if (type(value) is int and value > 0) or (value is None and name in _NEEDED_IF_NONE):
                fields[name] = _SIZES.get(name, MLP)
        elif _is_token(name) and value is not None:
            fields[name] = _special_token(name, value, defaults)
        elif "drop" in name and isinstance(value, float) and not keep_dropout:
            fields[name] = 0.0
    if "kv_lora_rank" in defaults:
        fields |= {name: size for name, size in _LATENT_ATTENTION.items() if name in fields}
    if "use_mamba_kernels" in defaults:
        fields["use_mamba_kernels"] = False
    return _construct(type(default), fields | overrides, nested)


def _construct(config_class, fields, nested):
    """Most classes take nested configurations as dictionaries; a few in transformers 4 only as objects."""
    with contextlib.suppress(ValueError):
        config = config_class(**fields, **{name: value.to_dict() for name, value in nested.items()})
        if all(getattr(config, name) is not None for name in nested):
            return config
    return config_class(**fields, **nested)


def _is_token(name):
    return name.endswith(("_token_id", "_token_index"))


def _special_token(name, value, defaults):
    if isinstance(value, int) and value < 4:
        return value
    return FIRST_SPECIAL_TOKEN + sorted(filter(_is_token, defaults)).index(name)


def _layer_fields(defaults, overrides):
    """Two layers, or as many as it takes to have one of each kind."""
    counts = {name: defaults[name] for name in _LAYER_COUNTS.split() if type(defaults.get(name)) is int}
    kinds = {
        name: list(dict.fromkeys(value))
        for name, value in defaults.items()
        if isinstance(value, list) and value and isinstance(value[0], str) and len(value) in counts.values()
    }
    layers = next((overrides[name] for name in counts if name in overrides), max([2, *map(len, kinds.values())]))
    return dict.fromkeys(counts, layers) | {name: (kind * layers)[:layers] for name, kind in kinds.items()}
