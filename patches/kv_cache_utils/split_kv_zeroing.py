from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_ZEROER = "vllm.v1.worker.cpu.utils:CPUKVBlockZeroer"


def _note_tuples(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, static_forward_context: Any, **kwargs: Any) -> None:
        from ascend_overlay.kv_cache.allocation import LayerCache

        original(self, *args, static_forward_context=static_forward_context, **kwargs)
        # Like vLLM's, it leaves recurrent states alone.
        caches = (getattr(layer, "kv_cache", None) for layer in static_forward_context.values())
        self.tuple_caches = [cache for cache in caches if type(cache) is LayerCache]

    return __init__


def _zero_tuples(original: Callable[..., None]) -> Callable[..., None]:
    def zero_block_ids(self: Any, block_ids: list[int]) -> None:
        from ascend_overlay.kv_cache.allocation import zero_blocks

        original(self, block_ids)
        zero_blocks(self.tuple_caches, block_ids)

    return zero_block_ids


def _probe() -> Evidence:
    import torch
    from vllm.v1.worker.cpu.utils import CPUKVBlockZeroer
    from vllm.v1.worker.utils import AttentionGroup

    from ascend_overlay.kv_cache.allocation import LayerCache
    from ascend_overlay.patches.cache_probing import attention_group
    from ascend_overlay.version_gates.adapter import specs_of

    ((name, spec),) = specs_of(attention_group("layers.0.attn")).items()
    pair = LayerCache(torch.ones(2, 4), torch.ones(2, 4))
    CPUKVBlockZeroer(
        torch.device("cpu"),
        attn_groups_iter=[AttentionGroup(None, [name], spec, 0)],
        kernel_block_sizes=[spec.block_size],
        static_forward_context={name: SimpleNamespace(kv_cache=pair)},
        num_blocks=2,
    ).zero_block_ids([1])
    sums = [tensor.sum(1).tolist() for tensor in pair]
    return Evidence(sums != [[4, 0]] * 2, f"sums of K's and V's blocks after zeroing one: {sums}")


PATCH = Patch(
    id="split-kv-zeroing",
    family=Family.KV_CACHE_UTILS,
    kind=Kind.WRAP,
    targets={f"{_ZEROER}.__init__": _note_tuples, f"{_ZEROER}.zero_block_ids": _zero_tuples},
    versions=">=0.34.0",
    reason=(
        "A block that the scheduler wants zeroed silently keeps its old contents, as vLLM skips a "
        "cache that is not one tensor. A NaN left there spoils a kernel that loads whole blocks."
    ),
    remove_when="vLLM zeroes blocks of a (K, V) pair.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "Every cache in vLLM's tree is one tensor."),
    probe=_probe,
    relies_on=("vllm.model_executor.layers.attention.attention:Attention.kv_cache",),
)
