"""Lists the layers whose work the overlay takes over, and the options that it implements for each.

An option is an argument of the layer's constructor, unless it is None or its default. One that is
not listed here is refused, so a new one in a model or in a release of vLLM cannot pass unread.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ascend_overlay.runner.admission.options import Options, fields_of
from ascend_overlay.runner.attention.base import OverlayBackend
from ascend_overlay.runner.layers.fused_moe import QuantizedExperts
from ascend_overlay.runner.layers.gdn import DeviceGatedDeltaNet
from ascend_overlay.runner.layers.mamba2 import DeviceMambaMixer2
from ascend_overlay.runner.layers.mla import DeviceMLAWrapper
from ascend_overlay.runner.layers.mm_encoder_attention import DeviceEncoderAttention


class Rule(NamedTuple):
    """Says which options of one kind of layer are served."""

    subject: str  # for messages
    any_value: str  # names, between spaces
    # An object is compared by the name of its class, and a class by its own.
    some_values: Mapping[str, Collection[object]] = {}
    # Adds what the layer takes from elsewhere than its arguments, and drops what changes nothing.
    complete: Callable[[Any, Options], None] = lambda layer, options: None


_PLUMBING = "prefix cache_config quant_config model_config vllm_config"
_SILU = ("silu", "swish")


def _complete_attention(layer: Attention, options: Options) -> None:
    if layer.head_size_v == layer.head_size:
        options.pop("head_size_v", None)
    if layer.kv_cache_update_bypass:
        options["kv_cache_update_bypass"] = True
    if layer.use_mm_prefix:
        options["is_mm_prefix_lm"] = True
    else:
        options.pop("mm_prefix_clamp_sliding_window", None)
    options["kv_cache_dtype"] = layer.kv_cache_dtype


ATTENTION = Rule(
    "attention",
    f"{_PLUMBING} num_heads head_size scale num_kv_heads per_layer_sliding_window "
    "logits_soft_cap sinks kv_sharing_target_layer_name is_mm_prefix_lm "
    # We always clamp. Without this, vLLM gives only images that lie within the window.
    "mm_prefix_clamp_sliding_window",
    {"kv_cache_dtype": ["auto"], "use_alibi_sqrt": [False]},
    _complete_attention,
)


def _complete_encoder(layer: EncoderOnlyAttention, options: Options) -> None:
    _complete_attention(layer, options)
    if issubclass(layer.attn_backend, OverlayBackend):  # vLLM wraps ours, to say "not causal"
        del options["attn_backend"]
    options.pop("per_layer_sliding_window", None)
    if layer.sliding_window is not None:
        options["sliding_window"] = layer.sliding_window


ENCODER_ATTENTION = Rule(
    "attention in both directions",
    f"{_PLUMBING} num_heads head_size scale num_kv_heads attn_type",
    {"kv_cache_dtype": ["auto"]},
    _complete_encoder,
)

TOWER_ATTENTION = Rule("encoder's attention", "prefix num_heads head_size scale num_kv_heads")


def _complete_mla(layer: DeviceMLAWrapper, options: Options) -> None:
    options |= fields_of(options.pop("mla_modules"))
    # Our kernels read the rotary layer's table, and never call the layer.
    options["rotary_emb"] = rope = layer.rotary_emb
    if getattr(rope, "is_neox_style", False):
        options["is_neox_style"] = True
    if getattr(rope, "rotary_dim", layer.qk_rope_head_dim) != layer.qk_rope_head_dim:
        options["rotary_dim"] = rope.rotary_dim
    options["kv_cache_dtype"] = layer.mla_attn.kv_cache_dtype
    if get_current_vllm_config().model_config.is_mm_prefix_lm:  # vLLM tells only `Attention`
        options["is_mm_prefix_lm"] = True


MLA = Rule(
    "MLA",
    f"{_PLUMBING} hidden_size num_heads scale qk_nope_head_dim qk_rope_head_dim v_head_dim "
    "q_lora_rank kv_lora_rank kv_b_proj o_proj fused_qkv_a_proj kv_a_proj_with_mqa q_b_proj q_proj "
    "is_sparse indexer_rotary_emb skip_topk "
    # These only choose among vLLM's own kernels, or give them buffers.
    "topk_indices_buffer index_group_builder allow_short_prefill_indexer_scoring_skip "
    "fuse_qkv_rmsnorm shardq_eligible",
    {
        "kv_cache_dtype": ["auto", "int8"],
        "rotary_emb": ["RotaryEmbedding", "DeepseekScalingRotaryEmbedding"],
        "kv_a_layernorm": ["RMSNorm"],
        "q_a_layernorm": ["RMSNorm"],
        "indexer": ["Indexer"],
    },
    _complete_mla,
)


def _complete_experts(layer: MoERunner, options: Options) -> None:
    options["routed_experts_cls"] = type(layer.routed_experts)  # vLLM may have chosen another
    # vLLM's kernels differ in whether any other activation reads these.
    activation = options.get("activation", "silu")
    if activation == "swigluoai_uninterleave" and "swiglu_limit" in options:
        for name in "activation", "swiglu_limit", "swiglu_alpha", "swiglu_beta":
            options.pop(name, None)
    elif activation == "silu":
        options.pop("swiglu_limit", None)
    if isinstance(layer.routed_experts.quant_method, QuantizedExperts) and "has_bias" in options:
        options["has_bias with quantized experts"] = True


EXPERTS = Rule(
    "mixture of experts",
    f"{_PLUMBING} num_experts top_k hidden_size intermediate_size params_dtype renormalize "
    "use_grouped_topk num_expert_group topk_group custom_routing_function routed_scaling_factor "
    "e_score_correction_bias has_bias hash_indices_table "
    # vLLM's own code does what these ask, while it loads or around our kernels.
    "tp_size dp_size is_sequence_parallel reduce_results ckpt_names is_fused_checkpoint_transposed "
    "n_shared_experts shared_expert_prefix router_logits_dtype gate shared_experts "
    "shared_expert_gate routed_input_transform routed_output_transform routed_scale_mode "
    "apply_routed_scale_to_output runner_args",
    {
        "activation": ["silu", "gelu", "gelu_tanh", "gelu_pytorch_tanh", "swigluoai"],
        "scoring_func": ["softmax", "sigmoid", "sqrtsoftplus"],
        "routed_experts_cls": ["RoutedExperts", "TransformersRoutedExperts", "GptOssRoutedExperts"],
        "runner_cls": ["TransformersMoERunner"],
    },
    _complete_experts,
)


def _complete_gated_delta(layer: DeviceGatedDeltaNet, options: Options) -> None:
    options |= {"activation": layer.activation, "output_gate_type": layer.norm.activation}


GATED_DELTA = Rule(
    "gated delta layer",
    f"{_PLUMBING} config gqa_interleaved_layout reduce_results norm_eps a_log_dtype "
    "overlap_ba_proj fused_gdn_gated_rms_norm",  # these two only choose among vLLM's own kernels
    {"activation": _SILU, "output_gate_type": [*_SILU, "sigmoid"]},
    _complete_gated_delta,
)


def _complete_mamba2(layer: DeviceMambaMixer2, options: Options) -> None:
    options["quantization"] = get_current_vllm_config().model_config.quantization


MAMBA2 = Rule(
    "Mamba 2 layer",
    f"{_PLUMBING} hidden_size ssm_state_size conv_kernel_size intermediate_size use_conv_bias "
    "use_bias n_groups num_heads head_dim rms_norm_eps use_rms_norm",
    {"activation": _SILU, "quantization": [None]},
    _complete_mamba2,
)

_BY_CLASS = {
    Attention: ATTENTION,
    EncoderOnlyAttention: ENCODER_ATTENTION,
    DeviceEncoderAttention: TOWER_ATTENTION,
    DeviceMLAWrapper: MLA,
    DeviceGatedDeltaNet: GATED_DELTA,
    DeviceMambaMixer2: MAMBA2,
}


def rule_of(layer: object) -> Rule | None:
    """Return the rule of a layer's own class. A subclass may compute anything, so has none."""
    if isinstance(layer, MoERunner):  # whose class is one of its options
        return EXPERTS
    return _BY_CLASS.get(type(layer))
