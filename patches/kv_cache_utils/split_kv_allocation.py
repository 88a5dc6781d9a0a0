from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _allocate_apart(original: Callable[..., Any]) -> Callable[..., Any]:
    def allocate_kv_cache(kv_cache_config: Any, *args: Any, **kwargs: Any) -> Any:
        from ascend_overlay.runner.kv_cache_config import allocate_caches

        return allocate_caches(kv_cache_config)

    return allocate_kv_cache


def _probe() -> Evidence:
    from types import SimpleNamespace

    import torch
    from vllm.config import set_current_vllm_config
    from vllm.v1.kv_cache_layout import KVCacheLayout
    from vllm.v1.worker.utils import allocate_kv_cache

    from ascend_overlay.devices.native.blocks import NATIVE_BLOCKS
    from ascend_overlay.patches.probing import tiny_cache_plan, tiny_config
    from ascend_overlay.runner.attention.paged import PagedBackend

    config = tiny_config()
    config.compilation_config.static_forward_context["layers.0.attn"] = SimpleNamespace(
        get_attn_backend=lambda: PagedBackend,
        impl=SimpleNamespace(kernels=SimpleNamespace(blocks=NATIVE_BLOCKS)),
        num_kv_heads=1,
        is_draft_layer=False,
    )
    with set_current_vllm_config(config):
        caches = allocate_kv_cache(
            tiny_cache_plan(config), torch.device("cpu"), KVCacheLayout.LBNHC
        )
    (cache,) = caches.values()
    tensors = [cache] if isinstance(cache, torch.Tensor) else cache
    count = len({tensor.untyped_storage().data_ptr() for tensor in tensors})
    return Evidence(count == 1, f"allocations behind one layer's K and V: {count}")


PATCH = Patch(
    id="split-kv-allocation",
    family=Family.KV_CACHE_UTILS,
    kind=Kind.REPLACE,
    targets={"vllm.v1.worker.utils:allocate_kv_cache": _allocate_apart},
    versions=">=0.34.0",
    reason=(
        "The 310P's attention kernels refuse the cache: vLLM hands each layer a strided view of "
        "one buffer, with K and V interleaved, where they need two whole NZ tensors."
    ),
    remove_when="A platform or attention backend can allocate each layer's cache itself.",
    upstream=Upstream(
        UpstreamState.NOT_REPORTED, "Its allocate argument still asks for one backing buffer."
    ),
    probe=_probe,
)
