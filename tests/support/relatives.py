"""Tiny text models that are built from the layers of `families`, with their real head sizes."""

_EXPERTS = {"initializer_range": 0.06, "num_experts_per_tok": 3}
_GLM = _EXPERTS | {
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
# Published configs have the routing and rotary fields. vLLM reads them, and transformers does not.
_GLM5 = _GLM | {
    "initializer_range": 0.04,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 96,
    "index_topk": 128,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rope_interleave": True,
    "indexer_rope_interleave": True,
}
_HALF_ROTARY = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}

RELATIVES = {
    "mixtral": (
        "mixtral",
        _EXPERTS | {"head_dim": 128, "num_local_experts": 8, "intermediate_size": 32},
    ),
    # GLM-4.5, 4.6 and 4.7
    "glm4-moe": (
        "glm4_moe",
        _GLM
        | {"head_dim": 128, "use_qk_norm": True, "attention_bias": True}
        | {"rope_parameters": _HALF_ROTARY},
    ),
    "glm5": ("glm_moe_dsa", _GLM5),
    # As GLM-5.1 and later: layers 0 and 2 have an indexer, and layers 1 and 3 reuse its selection.
    "glm5-shared": (
        "glm_moe_dsa",
        _GLM5 | {"num_hidden_layers": 4, "index_topk_freq": 2, "index_skip_topk_offset": 1},
    ),
    "minimax-m2": (
        "minimax_m2",
        _EXPERTS
        | {"head_dim": 128, "num_local_experts": 8, "intermediate_size": 32}
        | {"rotary_dim": 64, "rope_parameters": _HALF_ROTARY}
        | {"scoring_func": "sigmoid", "use_routing_bias": True}
        | {"bos_token_id": 0, "eos_token_id": 1},
    ),
}
