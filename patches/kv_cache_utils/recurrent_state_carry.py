from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _leave_to_kernels(original: Callable[..., None]) -> Callable[..., None]:
    def preprocess_state(
        self: Any,
        input_batch: Any,
        block_tables: Any,
        kv_cache_config: Any,
        num_computed_tokens: Any,
    ) -> None:
        """Do nothing: a recurrent layer's kernels read a state from one block and write another."""

    return preprocess_state


def _probe() -> Evidence:
    from vllm.v1.worker.cpu.model_states.mamba_hybrid import MambaHybridModelState

    # Read, not run: given a card's addresses, it would end the process.
    by_address = "memmove" in MambaHybridModelState.preprocess_state.__code__.co_names
    return Evidence(by_address, f"preprocess_state calls the host's memmove: {by_address}")


PATCH = Patch(
    id="recurrent-state-carry",
    family=Family.KV_CACHE_UTILS,
    kind=Kind.REPLACE,
    targets={
        "vllm.v1.worker.cpu.model_states.mamba_hybrid:MambaHybridModelState.preprocess_state": (
            _leave_to_kernels
        )
    },
    versions=">=0.34.0",
    reason=(
        "A hybrid model crashes its worker at the first block boundary: vLLM moves the recurrent "
        "state with the host's memmove, on addresses that are the card's."
    ),
    remove_when="vLLM's Triton-free runner moves states with torch, and zeroes a new request's.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM means that runner for host memory."),
    probe=_probe,
)
