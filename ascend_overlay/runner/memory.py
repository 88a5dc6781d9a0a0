"""Decides how much memory the KV cache gets."""

from typing import NamedTuple

from ascend_overlay.devices.interface import Device, Memory
from ascend_overlay.errors import OverlayError


class MemoryFlags(NamedTuple):
    cache_bytes: int | None  # --kv-cache-memory-bytes
    utilization: float  # --gpu-memory-utilization, or vLLM's default
    utilization_given: bool


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def cache_budget(device: Device, memory: Memory, flags: MemoryFlags, extra_share: float = 0) -> int:
    """Return the cache's bytes, given the `memory` that was measured after profiling.

    `extra_share` of the cache's size is needed once more, for a moment during start-up.
    """
    room = int((memory.free - memory.transient) / (1 + extra_share))
    if flags.cache_bytes:
        # The user's own figure may eat into the reserve, but not into what a step is seen to need.
        if flags.cache_bytes > room:
            raise OverlayError(
                f"--kv-cache-memory-bytes asks for {gib(flags.cache_bytes)}, and the {device.name} "
                f"has room for {gib(max(room, 0))} beside the model. Lower or drop the flag."
            )
        return flags.cache_bytes
    reserve = int(memory.total * device.workspace_share)
    allowed = int(memory.total * flags.utilization) - memory.held
    if device.reserves_within_utilization:
        allowed -= reserve
    budget = min(min(allowed, memory.free - reserve) - memory.transient, room)
    if budget <= 0:
        raise OverlayError(
            f"No memory is left for the KV cache. Of the {device.name}'s {gib(memory.total)}, "
            f"--gpu-memory-utilization allows {flags.utilization:.0%} and {gib(memory.free)} is "
            f"free; the model holds {gib(memory.held)}, a step needs {gib(memory.transient)} and "
            f"the reserve is {gib(reserve)}. Raise that flag, lower --max-num-batched-tokens, or "
            "serve a smaller model."
        )
    if device.default_cache_limit and not flags.utilization_given:
        return min(budget, device.default_cache_limit)
    return budget


def describe_small_cache(device: Device, finding: str) -> str:
    """Return advice around vLLM's `finding`, which has the length that would fit."""
    message = f"The KV cache is too small. Lower --max-model-len, or set it to auto. {finding}"
    if limit := device.default_cache_limit:
        message += f" Without a memory flag, the {device.name}'s cache is at most {gib(limit)}."
    return message
