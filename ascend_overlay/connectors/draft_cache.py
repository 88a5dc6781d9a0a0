"""Tells the cache of a draft model from the target's.

The target's blocks do not depend on speculation, so any two servers of a model share them. A
draft's go only to a server with the same draft, whatever its number of speculative tokens.
"""

from typing import NamedTuple


class DraftCache(NamedTuple):
    """Describes the layers of a draft model that have a cache. It is on the wire."""

    model: str  # a digest
    layers: list[str]
