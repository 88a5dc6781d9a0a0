from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.cache_probing import attention_group, cache_manager, request
from ascend_overlay.patches.vllm_classes import SINGLE_TYPE_MANAGER, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _cap_after_the_hit(original: Callable[..., int]) -> Callable[..., int]:
    def get_num_blocks_to_allocate(
        self: Any,
        request_id: str,
        num_tokens: int,
        new_computed_blocks: Any,
        total_computed_tokens: int,
        *args: Any,
        apply_admission_cap: bool = False,
        **kwargs: Any,
    ) -> int:
        if apply_admission_cap and (cap := self.max_admission_blocks_per_request) is not None:
            skipped = self.get_num_skipped_tokens(total_computed_tokens) // self.block_size
            num_tokens = min(num_tokens, (skipped + cap) * self.block_size)
        leading = request_id, num_tokens, new_computed_blocks, total_computed_tokens
        return original(self, *leading, *args, **kwargs)

    return get_num_blocks_to_allocate


def _probe() -> Evidence:
    def is_admitted(hit: int) -> bool:
        manager = cache_manager([attention_group("a", 64)], free_blocks=6, enable_caching=False)
        options = {"num_external_computed_tokens": hit, "full_sequence_must_fit": True}
        return manager.allocate_slots(request("r", 2048), 16, **options) is not None

    admitted = {hit: is_admitted(hit) for hit in (0, 1024)}
    found = f"a request that needs 9 blocks is admitted to 6, by the length of its hit: {admitted}"
    return Evidence(any(admitted.values()), found)


PATCH = Patch(
    id="window-admission",
    family=Family.KV_CACHE_COORDINATOR,
    kind=Kind.WRAP,
    targets={
        "vllm.v1.core.single_type_kv_cache_manager:"
        "SingleTypeKVCacheManager.get_num_blocks_to_allocate": _cap_after_the_hit
    },
    versions=">=0.34.0",
    reason=(
        "After a long cache hit, a sliding-window request is admitted with no blocks set aside "
        "for it, so it runs out of them half-way through its prompt."
    ),
    remove_when="vLLM caps a request's blocks after it has left out those behind the window.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vllm-ascend patches the same fault."),
    probe=_probe,
    relies_on=members(
        SINGLE_TYPE_MANAGER,
        "block_size",
        "get_num_skipped_tokens",
        "max_admission_blocks_per_request",
    ),
    indispensable=False,
)
