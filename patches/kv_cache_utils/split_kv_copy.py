from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _copy_pairs(original: Callable[..., None]) -> Callable[..., None]:
    def copy_kv_cache_blocks_inplace(
        kv_caches: Any, num_blocks: int, kv_cache_block_copies: Any
    ) -> None:
        from ascend_overlay.kv_cache.allocation import copy_blocks

        copy_blocks(kv_caches, kv_cache_block_copies)

    return copy_kv_cache_blocks_inplace


def _probe() -> Evidence:
    import torch
    from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
    from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

    from ascend_overlay.kv_cache.allocation import LayerCache

    pair = LayerCache(torch.eye(2), torch.eye(2))
    try:
        copy_kv_cache_blocks_inplace([pair], 2, [KVCacheBlockCopy(0, 1)])
    except AttributeError as error:
        return Evidence(True, f"copying a block of a (K, V) pair raises {error!r}")
    copied = all(tensor[1].tolist() == [1, 0] for tensor in pair)
    return Evidence(not copied, f"the block was copied in both K and V: {copied}")


PATCH = Patch(
    id="split-kv-copy",
    family=Family.KV_CACHE_UTILS,
    kind=Kind.REPLACE,
    targets={"vllm.v1.worker.utils:copy_kv_cache_blocks_inplace": _copy_pairs},
    versions=">=0.34.0",
    reason=(
        "The engine dies when its scheduler asks for a block to be copied, as vLLM's own does for "
        "hybrid models: the copy expects one tensor a layer and views it as bytes, which an NZ "
        "tensor refuses."
    ),
    remove_when="vLLM copies blocks of a (K, V) pair, without viewing their storage as bytes.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "Every cache in vLLM's tree is one tensor."),
    probe=_probe,
)
