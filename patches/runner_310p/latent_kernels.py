from typing import Any

from ascend_overlay.patches.vllm_classes import members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register(register_oot: Any) -> None:
    from ascend_overlay.runner.layers.mla import DeviceMLAWrapper

    register_oot(DeviceMLAWrapper)


def _probe() -> Evidence:
    import torch

    from ascend_overlay.patches import layer_probing as probing

    with probing.sparse_mla_layer() as (config, layer):
        probing.load_dummy_weights(config, layer)
        inputs = (
            torch.arange(probing.TOKENS),
            torch.ones(probing.TOKENS, probing.SIZES["hidden_size"]),
        )
        places = "model_executor/layers/sparse_attn_indexer", "model_executor/layers/quantization/"
        with probing.forward_context(config):
            return probing.fails_in(
                "the profile run of sparse MLA", lambda: layer.self_attn(*inputs, None), *places
            )


PATCH = Patch(
    id="latent-kernels",
    family=Family.RUNNER_310P,
    kind=Kind.REGISTER,
    targets={
        "vllm.model_executor.layers.mla:"
        "MultiHeadLatentAttentionWrapper.register_oot[MultiHeadLatentAttentionWrapper]": _register
    },
    versions=">=0.34.0",
    reason=(
        "DeepSeek models cannot use their compressed cache: vLLM's MLA layer and sparse indexer "
        "call CUDA kernels, the indexer in FP8."
    ),
    remove_when="vLLM's MLA layer and indexer leave all their kernels to the backend.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own layers."),
    probe=_probe,
    relies_on=(
        *members(
            "vllm.model_executor.layers.attention.mla_attention:MLAAttention",
            "impl",
            "kv_b_proj",
            "kv_cache",
            "layer_name",
            "process_weights_after_loading",  # sets W_UK_T and W_UV by name
            "scale",
        ),
        "vllm.model_executor.layers.layernorm:RMSNorm.variance_epsilon",
        # Its table and its pairing of neighbouring channels are used without calling it.
        "vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope:"
        "DeepseekScalingRotaryEmbedding._compute_cos_sin_cache",
        "vllm.model_executor.models.deepseek_v2:DeepseekV2MLAAttention.__init__",
        *members(
            "vllm.model_executor.models.deepseek_v2:Indexer",
            "forward",  # calls wk_weights_proj, which a helper sets
            "head_dim",
            "k_cache",
            "k_norm",
            "n_head",
            "topk_tokens",
            "wq_b",
        ),
    ),
)
