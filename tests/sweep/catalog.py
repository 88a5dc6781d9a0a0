"""What each architecture's fixture needs beyond smaller sizes."""

from collections.abc import Mapping
from typing import NamedTuple

_V3 = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_GQA = {"head_dim": 64, "num_key_value_heads": 2}
_ONE_DENSE = {"first_k_dense_replace": 1, "mlp_layer_types": ["dense"] + 3 * ["sparse"]}
_MROPE = {"rope_parameters": {"mrope_section": [8, 12, 12]}}
_TOWER_56 = {"vision_config": {"image_size": 56, "patch_size": 14}}
_GEMMA4 = {"global_head_dim": 128, "use_bidirectional_attention": "vision"}
_GLM4V = {
    "attention_bias": True,
    "rope_parameters": {"mrope_section": [4, 6, 6], "partial_rotary_factor": 0.5},
}
_LFM2 = {"block_dim": 256, "conv_dim": 256, "layer_types": ["conv", "full_attention"] * 2}
# CI also runs some in 16 bits. Those have their real head sizes, and are mild enough that a flipped
# choice of expert stays within the tolerance.
_FOR_CARDS = {"num_hidden_layers": 2, "layer_types": ..., "num_attention_heads": 2}
_HEADS_OF_128 = _FOR_CARDS | {"head_dim": 128, "num_key_value_heads": 1}
_MILD_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 4}
_QWEN3_TOWER = {"hidden_size": 144, "num_position_embeddings": 64, "deepstack_visual_indexes": [0]}
_QWEN3_VL = _HEADS_OF_128 | {
    "rope_parameters": {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
}
_QWEN3_5 = {
    "head_dim": 256,
    "rope_parameters": {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
}
# What shrinking cannot guess, by model type; `...` drops a field. Many are fields that published
# checkpoints have and vLLM reads, and that transformers' class no longer writes.
CHANGES = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v2": {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _V3,
    "deepseek_v32": _V3 | {"index_n_heads": 32},
    "deepseek_v4": {"num_key_value_heads": 1, "head_dim": 512, "o_groups": 2, "index_n_heads": 16},
    "falcon_h1": {"mamba_d_ssm": 512, "mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 128},
    "gemma3": _TOWER_56 | {"mm_tokens_per_image": 16},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gemma4": {
        "vision_config": {
            "hidden_size": 128,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "default_output_length": 70,
        }
    },
    "gemma4_text": _GEMMA4,
    "gemma4_unified": {
        "vision_config": {"mm_embed_dim": 128, "output_proj_dims": 128, "num_soft_tokens": 70}
    },
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe": {"head_dim": 64, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _V3 | _ONE_DENSE,
    "glm4v_moe_text": _GLM4V | {"head_dim": 64, "use_qk_norm": False},
    "glm4v_text": _GLM4V,
    "glm_ocr_text": {
        "rope_parameters": {"mrope_section": [8, 12, 12], "partial_rotary_factor": 1.0}
    },
    "glm_moe_dsa": _V3
    | {"index_n_heads": 32, "rope_interleave": True, "indexer_rope_interleave": True},
    "granitemoehybrid": {
        "mamba_n_heads": 8,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "layer_types": ["mamba", "attention"] * 2,
        "position_embedding_type": "nope",
    },
    "hrm_text": {"H_cycles": 1, "L_cycles": 1, "num_layers_per_stack": 2},
    "hunyuan_v1_dense": _GQA,
    "hunyuan_v1_moe": _GQA,
    "hy_v3": _ONE_DENSE | {"expert_hidden_dim": 64, "route_norm": True, "qk_norm": True},
    "internvl": {"vision_config": {"image_size": [56, 56]}, "image_seq_length": 4},
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "llava": _TOWER_56 | {"image_seq_length": 16},
    "llava_next": _TOWER_56 | {"image_grid_pinpoints": [[56, 112], [112, 56]]},
    "llava_onevision": _TOWER_56 | {"image_grid_pinpoints": [[56, 112], [112, 56]]},
    "longcat_flash": {
        "num_layers": 2,
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_num": 4,
        "zero_expert_type": "identity",
    },
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "mimo_v2_flash": {
        "head_dim": 192,
        "hybrid_layer_pattern": [0, 1, 1, 1],
        "layernorm_epsilon": 1e-5,
        "moe_layer_freq": [0, 1, 1, 1],
        "sliding_window_size": 40,
        "swa_head_dim": 192,
        "swa_v_head_dim": 128,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
    },
    "minimax_m2": {
        "rotary_dim": 32,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "rope_parameters": {"partial_rotary_factor": 0.5},
    },
    "mistral3": {"vision_config": {"image_size": 112}},
    "nemotron": _GQA,
    "nemotron_h": {"mamba_num_heads": 8, "n_groups": 2},
    "paddleocr_vl": {"vision_config": {"hidden_size": 144, "image_size": 112}},
    "paddleocr_vl_text": _HEADS_OF_128 | {"rope_parameters": {"mrope_section": [16, 24, 24]}},
    "kimi_k25": {
        "text_config": _FOR_CARDS
        | _MILD_EXPERTS
        | {"num_key_value_heads": 2, "first_k_dense_replace": 1, "mlp_layer_types": ...},
        "vision_config": {"hidden_size": 144, "pos_emb_height": 8, "pos_emb_width": 8},
        "projection_hidden_size": 144,
        "tie_word_embeddings": False,
    },
    "qwen3_asr": {"text_config": _HEADS_OF_128},
    "qwen2_5_vl": {"vision_config": {"fullatt_block_indexes": [1]}},
    "qwen2_5_vl_text": _MROPE,
    "qwen3_5": {"vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": []}},
    "qwen3_5_moe": {"vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": []}},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_vl": {"vision_config": _QWEN3_TOWER},
    "qwen3_vl_text": _QWEN3_VL,
    "ministral": {"head_dim": 64},
    "bert": {"position_embedding_type": "absolute"},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen3_asr_encoder": {"conv_chunksize": 500, "downsample_hidden_size": 16},
    "step3p5": {"sliding_window": 40},
    "roberta": {"position_embedding_type": "absolute", "pad_token_id": 1},
    "xlm-roberta": {"position_embedding_type": "absolute", "pad_token_id": 1},
    "falcon": {"ffn_hidden_size": 1024},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "minicpm_ocr": {"tie_word_embeddings": False},  # as in its text config
    "gte": {"position_embedding_type": "rope"},
    "voxtral_encoder": {"downsample_factor": 4},
    "qwen2_5_omni_text": _MROPE,
    "cosmos3_edge_text": _MROPE,
    "ernie4_5_vl_moe_text": {"rope_parameters": {"mrope_section": [12, 12, 8]}},
    "hunyuan_vl_text": _GQA,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
    | {"layer_types": ...},
    "moss_transcribe_diarize_audio": {"scale_embedding": False},
    "muse_glimmer": {"out_hidden_size": 512, "projector_hidden_size": 128},
    "qwen2_vl": {"vision_config": {"hidden_size": 256}},
    "qwen2_vl_text": _MROPE,
    "qwen3_vl_moe": {"vision_config": _QWEN3_TOWER},
    "qwen3_vl_moe_text": _QWEN3_VL | _MILD_EXPERTS | {"norm_topk_prob": True},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 64,
        "indexer_budget": 128,
        "indexer_compress_ratio": 4,
        "output_gate_type": "sigmoid",
    },
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "mamba_headdim": ...,
        "num_key_value_heads": 4,
        "hybrid_layer_ids": ...,
        "attention_hidden_size": ...,
        "attention_head_dim": ...,
        "kv_channels": ...,
        "num_query_groups": ...,
    },
    "zaya": {"num_experts_per_tok": 1},
}


class Variant(NamedTuple):
    """A fixture whose name is not that of one of transformers' classes."""

    built_as: str
    changes: Mapping = {}
    published: Mapping = {}  # changes to config.json, which only vLLM sees


def _renamed(name, built_as, changes=None, **published):
    return {name: Variant(built_as, changes or {}, published | {"architectures": [name]})}


_NO_PLE = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
VARIANTS = {
    "GlmMoeDsaForCausalLM+index_topk_freq": Variant(
        "GlmMoeDsaForCausalLM", {"indexer_types": ..., "index_topk_freq": 2}
    ),
    "Gemma4ForCausalLM+experts": Variant(
        "Gemma4ForCausalLM",
        _NO_PLE
        | {
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
    ),
    "Gemma4ForCausalLM+shared_kv": Variant(
        "Gemma4ForCausalLM",
        {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    ),
    "NemotronHForCausalLM+dense": Variant(
        "NemotronHForCausalLM", {"layers_block_type": ["mamba", "mlp", "attention", "mlp"]}
    ),
    **_renamed(
        "InternLM3ForCausalLM",
        "LlamaForCausalLM",
        {"bias": False, "qkv_bias": False},
        model_type="internlm3",
    ),
    **_renamed("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration"),
    **_renamed(
        "MiniCPMForCausalLM",
        "GraniteForCausalLM",  # the same sums under other names
        {
            "embedding_multiplier": 12.0,
            "residual_multiplier": 0.7,
            "logits_scaling": 2.0,
            "attention_multiplier": 0.125,
        },
        scale_emb=12,
        scale_depth=1.4,
        dim_model_base=128,
    ),
    **_renamed(
        "NomicBertModel",
        "NomicBertModel",
        activation_function="swiglu",
        mlp_fc1_bias=False,
        mlp_fc2_bias=False,
        qkv_proj_bias=False,
        rotary_emb_scale_base=None,
        rotary_emb_interleaved=False,
        layer_norm_epsilon=1e-12,
        n_inner=192,
        n_embd=256,
        n_layer=4,
    ),
    **_renamed("PhiMoEForCausalLM", "PhimoeForCausalLM"),
    **_renamed(
        "Qwen2ForRewardModel",
        "Qwen2ForTokenClassification",
        _HEADS_OF_128 | {"num_labels": 1, "id2label": ..., "label2id": ...},
    ),
    **_renamed(
        "Qwen3VLForSequenceClassification",
        "Qwen3VLForConditionalGeneration",
        is_original_qwen3_reranker=True,
        classifier_from_token=["n", "y"],
    ),
}
# vLLM serves these by converting another architecture, or under its own class of another name.
UNREGISTERED = [
    "LlamaForSequenceClassification",
    "MinistralForCausalLM",
    "Qwen2ForSequenceClassification",
    "Qwen3ForSequenceClassification",
    "Qwen3Model",
]
