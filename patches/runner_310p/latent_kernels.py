from typing import Any

from ascend_overlay.patches.probing import has_layer
from ascend_overlay.patches.vllm_classes import STATIC_FORWARD_CONTEXT, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register(register_oot: Any) -> None:
    from ascend_overlay.runner.latent_layer import DeviceLatentAttention

    register_oot(DeviceLatentAttention)


def _probe() -> Evidence:
    from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

    return has_layer(MultiHeadLatentAttentionWrapper)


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
        STATIC_FORWARD_CONTEXT,
        *members(
            "vllm.model_executor.layers.attention.mla_attention:MLAAttention",
            "kv_cache",
            "kv_cache_dtype",
            "layer_name",
            "process_weights_after_loading",  # sets W_UK_T and W_UV by name
            "scale",
        ),
        *members(
            "vllm.model_executor.models.deepseek_v2:Indexer",
            "forward",  # calls wk_weights_proj, which a helper sets
            "head_dim",
            "indexer_op",
            "k_cache",
            "k_norm",
            "n_head",
            "topk_tokens",
            "wq_b",
        ),
    ),
)
