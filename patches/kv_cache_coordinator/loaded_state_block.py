from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.cache_probing import (
    attention_group,
    cache_manager,
    recurrent_group,
    request,
)
from ascend_overlay.patches.vllm_classes import SINGLE_TYPE_MANAGER
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _count_the_loaded_state(original: Callable[..., int]) -> Callable[..., int]:
    from vllm.utils.math_utils import cdiv  # the target's module has loaded it

    def get_num_blocks_to_allocate(
        self: Any,
        request_id: str,
        num_tokens: int,
        new_computed_blocks: Any,
        total_computed_tokens: int,
        num_local_computed_tokens: int,
        num_tokens_main_model: int,
        *args: Any,
        **kwargs: Any,
    ) -> int:
        lengths = total_computed_tokens, num_local_computed_tokens, num_tokens_main_model
        count = original(
            self, request_id, num_tokens, new_computed_blocks, *lengths, *args, **kwargs
        )
        loaded, local, running = (cdiv(tokens, self.block_size) for tokens in lengths)
        # The loaded state takes a block, and the running one another once it has moved on.
        return count + (local < loaded < running)

    return get_num_blocks_to_allocate


def _probe() -> Evidence:
    manager = cache_manager([attention_group("a"), recurrent_group("m")], free_blocks=6)
    loaded = {"num_external_computed_tokens": 64, "delay_cache_blocks": True}
    try:
        blocks = manager.allocate_slots(request("r", 100), 16, **loaded)
    except ValueError as error:
        return Evidence(True, f"a request that needs 7 blocks, with 6 free, raises {error!r}")
    return Evidence(False, f"a request that needs 7 blocks, with 6 free, gets {blocks}")


PATCH = Patch(
    id="loaded-state-block",
    family=Family.KV_CACHE_COORDINATOR,
    kind=Kind.WRAP,
    targets={
        "vllm.v1.core.single_type_kv_cache_manager:"
        "MambaManager.get_num_blocks_to_allocate": _count_the_loaded_state
    },
    versions=">=0.34.0",
    reason=(
        "When a connector loads a recurrent state in the step that goes on from it, vLLM counts "
        "one block too few. In a nearly full cache that kills the engine."
    ),
    remove_when="vLLM's Mamba manager counts the block that a connector loads into.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vllm-ascend patches the same fault."),
    probe=_probe,
    relies_on=(f"{SINGLE_TYPE_MANAGER}.block_size",),
    indispensable=False,
)
