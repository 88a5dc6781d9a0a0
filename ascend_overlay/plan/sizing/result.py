"""Holds what a plan finds out about a model on a chip. This imports neither torch nor vLLM."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from ascend_overlay.blockers import Blocker

# What torch_npu can allocate on one device of the usual cards: an Atlas 300I Duo of 96 GB, which
# has two, and those of 64 GB. The figures are approximate, and from no card.
USUAL_GIB = {"310p": 43, "a2": 61, "a3": 61}
DECODE_CONTEXT = 1024  # tokens of the one request whose step is counted


@dataclass(frozen=True)
class Sizes:
    """Holds the figures of one engine. Those that start-up did not reach are None or empty."""

    memory_bytes: int  # of a device
    weight_bytes: list[int] = field(default_factory=list)  # for each device
    cache_tokens: int | None = None
    kernels: dict[str, list[str]] = field(default_factory=dict)  # by role
    graphs: list[int] = field(default_factory=list)  # their numbers of requests
    decode_step_bytes: int | None = None  # on one device of each pipeline stage, added up
    blockers: list[Blocker] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # that the workers would log

    @classmethod
    def from_json(cls, report: dict[str, Any]) -> Self:
        own = {each.name: report[each.name] for each in fields(cls)}
        own["blockers"] = [Blocker(**each) for each in report["blockers"]]
        return cls(**own)

    def lines(self) -> list[str]:
        """Return the figures and the warnings as text."""
        lines = []
        if self.weight_bytes:
            sizes = " or ".join(dict.fromkeys(map(gib, self.weight_bytes)))
            count = len(self.weight_bytes)
            devices = "one device" if count == 1 else f"each of {count} devices"
            lines.append(f"Weights: {sizes} on {devices} of {gib(self.memory_bytes)}")
        if self.cache_tokens is not None:
            lines.append(f"KV cache: {self.cache_tokens:,} tokens for each engine")
        if self.kernels:
            chosen = (f"{role}={'|'.join(names)}" for role, names in self.kernels.items())
            lines.append(f"Kernels: {', '.join(chosen)}")
        if self.decode_step_bytes is not None:
            batches = ", ".join(map(str, self.graphs))
            lines.append(f"Graphs: for batches of {batches}" if batches else "Graphs: none")
            lines.append(f"A decode step of one request moves {gib(self.decode_step_bytes)}")
        return lines + [f"Warning: {warning}" for warning in self.warnings]


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"
