"""Builds small cache groups and managers for probes, from each vLLM release's own classes."""

from typing import Any

BLOCK_SIZE = 16


def attention_group(
    name: str, window: int | None = None, sizes: dict[str, int] | None = None, **settings: Any
) -> Any:
    """Return a cache group of one attention layer. `settings` are a sliding window's."""
    import torch
    from vllm.v1 import kv_cache_interface as interface
    from vllm.v1.core import single_type_kv_cache_manager as managers

    page = {"block_size": BLOCK_SIZE, "num_kv_heads": 1, "head_size": 128, "dtype": torch.float32}
    page |= sizes or {}
    if window:
        settings["sliding_window"] = window
    if _has_layer_configs():
        manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
        layer = manager.layer_config(interface.AttentionSpec(**page), **settings)
        return interface.KVCacheGroup.from_layers({name: layer})
    kinds = interface.FullAttentionSpec, interface.SlidingWindowSpec, interface.SlidingWindowMLASpec
    return interface.KVCacheGroupSpec([name], kinds[min(len(settings), 2)](**page, **settings))


def recurrent_group(name: str) -> Any:
    """Return a cache group of one Mamba layer, with prefix caching."""
    import torch
    from vllm.v1 import kv_cache_interface as interface
    from vllm.v1.core.single_type_kv_cache_manager import MambaManager

    state = {"block_size": BLOCK_SIZE, "shapes": ((8,),), "dtypes": (torch.float32,)}
    if _has_layer_configs():
        layer = MambaManager.layer_config(interface.MambaSpec(**state), enable_prefix_caching=True)
        return interface.KVCacheGroup.from_layers({name: layer})
    return interface.KVCacheGroupSpec(
        [name], interface.MambaSpec(**state, mamba_cache_mode="align")
    )


def cache_manager(groups: list[Any], free_blocks: int = 64, **options: Any) -> Any:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.kv_cache_interface import KVCacheConfig

    sizes = {"scheduler_block_size": BLOCK_SIZE, "hash_block_size": BLOCK_SIZE}
    plan = KVCacheConfig(free_blocks + 1, [], groups)  # block 0 is never given out
    return KVCacheManager(plan, max_model_len=4096, max_in_flight_tokens=64, **sizes | options)


def request(name: str, tokens: int) -> Any:
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request

    init_none_hash(sha256)
    hasher = get_request_block_hasher(BLOCK_SIZE, sha256)
    return Request(name, list(range(tokens)), SamplingParams(), None, block_hasher=hasher)


def _has_layer_configs() -> bool:
    from vllm.v1 import kv_cache_interface

    return hasattr(kv_cache_interface, "KVCacheGroup")  # from vLLM 0.35
