"""Tells the cache of a draft model from the target's.

The target's blocks do not depend on speculation, so any two servers of a model share them. A
draft's go only to a server with the same draft, whatever its number of speculative tokens.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class DraftCache(NamedTuple):
    """Describes the layers of a draft model that have a cache. It is on the wire."""

    model: str  # a digest
    layers: list[str]


def draft_layers(config: "VllmConfig", cached_layers: Iterable[str]) -> frozenset[str]:
    """Return those of a worker's layers that are the draft model's."""
    layers = config.compilation_config.static_forward_context
    return frozenset(name for name in cached_layers if layers[name].is_draft_layer)
