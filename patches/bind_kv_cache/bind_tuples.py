from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _bind_finished(original: Callable[..., None]) -> Callable[..., None]:
    def bind_kv_cache_to_layers(kv_caches: dict[str, Any], forward_context: dict[str, Any]) -> None:
        finished = {name: cache for name, cache in kv_caches.items() if isinstance(cache, tuple)}
        for name, cache in finished.items():
            forward_context[name].kv_cache = cache
        original({n: c for n, c in kv_caches.items() if n not in finished}, forward_context)

    return bind_kv_cache_to_layers


def _probe() -> Evidence:
    import torch
    from vllm.model_executor.layers.attention.mla_attention import MLAAttention
    from vllm.v1.worker.utils import bind_kv_cache_to_layers

    layer, pair = MLAAttention.__new__(MLAAttention), (torch.ones(1), torch.ones(1))
    torch.nn.Module.__init__(layer)
    try:
        bind_kv_cache_to_layers({"layers.0.attn": pair}, {"layers.0.attn": layer})
    except AttributeError as error:
        return Evidence(True, f"binding a pair to an MLA layer raises {error!r}")
    return Evidence(
        layer.kv_cache is not pair, f"the layer holds a {type(layer.kv_cache).__name__}"
    )


# Not on bind_kv_cache, which no supported release calls.
PATCH = Patch(
    id="bind-tuples",
    family=Family.BIND_KV_CACHE,
    kind=Kind.WRAP,
    targets={"vllm.v1.worker.utils:bind_kv_cache_to_layers": _bind_finished},
    versions=">=0.34.0",
    reason=(
        "Start-up dies with an AttributeError on `squeeze`: MLA, Mamba and indexer layers cut "
        "their cache out of one tensor, and ours comes as a finished tuple."
    ),
    remove_when="vLLM's layers take a cache that is already in its parts.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "Every cache in vLLM's tree is one tensor."),
    probe=_probe,
    relies_on=("vllm.model_executor.layers.attention.attention:Attention.kv_cache",),
)
