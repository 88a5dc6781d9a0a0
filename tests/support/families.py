"""How each family's tiny model differs from a dense one. Heads and states have their real sizes."""

_MILD = {"initializer_range": 0.06}
_WINDOW = {"sliding_window": 40, "num_hidden_layers": 3}
_LOCAL, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SHARED_EXPERTS = _EXPERTS | {"shared_expert_intermediate_size": 48}
_DELTA = _MILD | {
    "head_dim": 256,
    "num_hidden_layers": 3,
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 1024,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_DEEPSEEK = _MILD | {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 32,
    "rope_parameters": _YARN,
}
_V3_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
MROPE = {"rope_type": "default", "rope_theta": 10000.0}
QWEN3_5 = _DELTA | {
    "rope_parameters": MROPE
    | {"mrope_section": [11, 11, 10], "mrope_interleaved": True, "partial_rotary_factor": 0.25},
    "mamba_ssm_dtype": "float32",
}

FAMILIES = {
    "gemma3": (
        "gemma3_text",
        _WINDOW | _MILD | {"head_dim": 256, "layer_types": [_LOCAL, _FULL, _LOCAL]},
    ),
    "ministral": (
        "ministral",
        _WINDOW
        | _MILD
        | {"head_dim": 128, "initializer_range": 0.1, "layer_types": [_FULL, _LOCAL, _LOCAL]},
    ),
    "mistral": ("mistral", {"head_dim": 128, "sliding_window": 40, "initializer_range": 0.1}),
    "qwen2-moe": ("qwen2_moe", SHARED_EXPERTS | {"hidden_size": 256, "initializer_range": 0.08}),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | _MILD | {"head_dim": 128, "norm_topk_prob": True}),
    "qwen3-next": ("qwen3_next", _DELTA | SHARED_EXPERTS),
    "qwen3.5": ("qwen3_5_text", QWEN3_5),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN3_5 | SHARED_EXPERTS),
    "granite": (
        "granitemoehybrid",
        {
            "hidden_size": 256,
            "initializer_range": 0.08,
            "num_hidden_layers": 3,
            "layer_types": ["mamba", "attention", "mamba"],
            "mamba_n_heads": 8,
            "mamba_d_head": 64,
            "mamba_d_state": 128,
            "mamba_chunk_size": 32,
            "attention_multiplier": 0.125,
            "position_embedding_type": "nope",
            "intermediate_size": 32,
            "shared_intermediate_size": 128,
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
        },
    ),
    "deepseek-v2": (
        "deepseek_v2",
        _DEEPSEEK | {"q_lora_rank": None, "n_group": 1, "topk_group": 1},
    ),
    "deepseek-v3": ("deepseek_v3", _DEEPSEEK | _V3_ROUTER),
    "deepseek-v3.2": (
        "deepseek_v32",
        _DEEPSEEK | _V3_ROUTER | {"index_topk": 128, "initializer_range": 0.045},
    ),
}
