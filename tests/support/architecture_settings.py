"""What some architectures need, beyond small sizes, to give a shallow model that runs."""

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8}
_LINEAR_THEN_FULL = {"layer_types": ["linear_attention", "full_attention"]}
_GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "per_layer_config": {1: {"head_dim": 16}},
}
# The last two layers read the keys and values that the first two leave in a dict.
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_DOTS3 = {"index_head_dim": 16, "index_n_heads": 4}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}

OWN_SETTINGS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 101},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 1, 1]}},
        "logit_scale": 0.5,
    },
    "dbrx": {"attn_config": {"kv_n_heads": 4, "clip_qkv": 8.0, "rope_theta": 1e4}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 0, "n_recurrent_layers": 2, "n_output_layers": 0},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note": _DOTS3,
    "dots3_note_text": _DOTS3,
    "gemma3n_text": _SHARED_KEYS
    | {"intermediate_size": 32, "activation_sparsity_pattern": [0.5, 0.0] * 2},
    "gemma4": _GEMMA4,
    "gemma4_text": _SHARED_KEYS,
    "gemma4_unified": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "granitemoehybrid": _MAMBA | _LINEAR_THEN_FULL,
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "kimi_linear": _LINEAR_THEN_FULL
    | {"num_experts_per_token": 2, "linear_head_dim": 8, "linear_num_heads": 4, "qk_head_dim": 16},
    "kolibri1_1": {"index_layers": [], "head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"qk_head_dim": 16, "zero_expert_num": 2, "expert_ffn_hidden_size": 32},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8},
    "marian": {"decoder_vocab_size": 96},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 4, "head_dim": 8},
    "olmo_hybrid": _LINEAR_THEN_FULL,
    # It seeds its dropout from the system, so two stock runs would differ.
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "hash_seed": 0}
    | {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0},
    "xlm": {"emb_dim": 32, "causal": True},
    "xlnet": {"d_head": 8},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"],
        "hybrid_layer_ids": [1],
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "mamba_headdim": 8,
        "kv_channels": 8,
        "num_query_groups": 4,
    },
    "zaya": {"num_experts_per_tok": 1},
}
