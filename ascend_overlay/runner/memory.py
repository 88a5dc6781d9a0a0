"""Decides how much memory the KV cache gets."""

from typing import NamedTuple

from ascend_overlay.devices.interface import Device, Memory
from ascend_overlay.errors import OverlayError

ASK_PLAN = "`ascend-overlay plan` tries a command line without a card."
_OTHERS_SHARE = 0.1  # of a device. Less may be only what the driver keeps.


class MemoryFlags(NamedTuple):
    cache_bytes: int | None  # --kv-cache-memory-bytes
    utilization: float  # --gpu-memory-utilization, or vLLM's default
    utilization_given: bool


class CacheRoom(NamedTuple):
    """Holds what a worker has measured after profiling, from which any flag's cache follows."""

    memory: Memory
    extra_share: float  # of the cache's size, needed once more for a moment during start-up
    budget: int = 0  # what the present flags give

    def most(self) -> int:
        """Return the largest cache that leaves room for a step, with no reserve."""
        return int((self.memory.free - self.memory.transient) / (1 + self.extra_share))

    def at(self, device: Device, utilization: float) -> int:
        """Return the cache that this --gpu-memory-utilization leaves, which may be negative."""
        memory = self.memory
        reserve = int(memory.total * device.workspace_share)
        allowed = int(memory.total * utilization) - memory.held
        if device.reserves_within_utilization:
            allowed -= reserve
        return min(min(allowed, memory.free - reserve) - memory.transient, self.most())

    def utilization_for(self, device: Device, cache_bytes: int) -> float:
        """Return the least --gpu-memory-utilization that leaves this cache, or 0 if none does."""
        shares = (percent / 100 for percent in range(1, 101))
        return next((share for share in shares if self.at(device, share) >= cache_bytes), 0)


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def cache_budget(device: Device, memory: Memory, flags: MemoryFlags, extra_share: float = 0) -> int:
    """Return the cache's bytes, given the `memory` that was measured after profiling."""
    room = CacheRoom(memory, extra_share)
    if flags.cache_bytes:
        # The user's own figure may eat into the reserve, but not into what a step is seen to need.
        if flags.cache_bytes > room.most():
            found = (
                f"--kv-cache-memory-bytes asks for {gib(flags.cache_bytes)}, and the {device.name} "
                f"has room for {gib(max(room.most(), 0))} beside the model."
            )
            sentences = found, describe_others(device, memory), "Lower or drop the flag."
            raise OverlayError(" ".join(filter(None, sentences)))
        return flags.cache_bytes
    if (budget := room.at(device, flags.utilization)) <= 0:
        raise OverlayError(_describe_no_cache(device, room, flags.utilization))
    if device.default_cache_limit and not flags.utilization_given:
        return min(budget, device.default_cache_limit)
    return budget


def describe_others(device: Device, memory: Memory) -> str:
    """Return a sentence on what other processes hold, or nothing if that is little."""
    if (others := memory.total - memory.free - memory.held) < _OTHERS_SHARE * memory.total:
        return ""
    if device.is_host:
        return f"Other processes hold {gib(others)} of the memory."
    return (
        f"Other processes and the driver hold {gib(others)} of the card: `npu-smi info` lists the "
        f"processes, and {device.visibility_variable} picks another card."
    )


def _describe_no_cache(device: Device, room: CacheRoom, utilization: float) -> str:
    memory = room.memory
    found = (
        f"No memory is left for the KV cache. Of the {device.name}'s {gib(memory.total)}, "
        f"--gpu-memory-utilization allows {utilization:.0%} and {gib(memory.free)} is free; the "
        f"model holds {gib(memory.held)}, a step needs {gib(memory.transient)} and the reserve is "
        f"{gib(memory.total * device.workspace_share)}."
    )
    if (most := room.at(device, 1)) > 0:
        advice = (
            f"The cache begins at --gpu-memory-utilization {room.utilization_for(device, 1):.2f}, "
            f"and has {gib(most)} at {room.utilization_for(device, most):.2f}."
        )
    else:
        smaller = "Lower --max-num-batched-tokens, or use" if -most < memory.transient else "Use"
        advice = (
            f"Even with that flag at 1, {gib(-most)} is lacking. {smaller} a larger "
            "--tensor-parallel-size or a smaller model."
        )
    return " ".join(filter(None, (found, describe_others(device, memory), advice, ASK_PLAN)))
