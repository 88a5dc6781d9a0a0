from typing import Any

from ascend_overlay.patches.vllm_classes import STATIC_FORWARD_CONTEXT, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_WRAPPER = "vllm.model_executor.layers.mla:MultiHeadLatentAttentionWrapper"


def _replace_cache(layer: Any) -> None:
    if layer.indexer is not None:
        from ascend_overlay.runner.layers.indexer_cache import give_float_cache

        give_float_cache(layer.indexer)


def _probe() -> Evidence:
    from ascend_overlay.patches import layer_probing as probing

    with probing.sparse_mla_layer() as (config, layer):
        dtype = layer.self_attn.indexer.k_cache.dtype
    return Evidence(dtype != config.model_config.dtype, f"a float32 indexer caches {dtype}")


PATCH = Patch(
    id="indexer-cache",
    family=Family.RUNNER_310P,
    kind=Kind.INSTANCE,
    targets={f"{_WRAPPER}.__init__[indexer-cache]": _replace_cache},
    versions=">=0.34.0",
    reason=(
        "Sparse MLA models do not start: vLLM packs the indexer's keys in FP8, which NPUs lack. "
        "The patch replaces the indexer's `k_cache`, also in the static forward context, by one in "
        "the model's dtype, and deletes its `indexer_op`."
    ),
    remove_when="vLLM's indexer can keep its keys in the model's dtype, on a platform's backend.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM has no hook for the indexer's cache."),
    probe=_probe,
    relies_on=(
        STATIC_FORWARD_CONTEXT,
        f"{_WRAPPER}.indexer",
        *members(
            "vllm.model_executor.models.deepseek_v2:Indexer", "head_dim", "indexer_op", "k_cache"
        ),
    ),
)
