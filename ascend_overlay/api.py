"""Exports all that a package needs to declare its own patches. See docs/own-patches.md."""

from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

__all__ = ["Evidence", "Family", "Kind", "OverlayError", "Patch", "Upstream", "UpstreamState"]
