"""Simulates pinned host memory, and the non-blocking copies that it allows."""

import functools
from dataclasses import dataclass

import torch

from ascend_overlay.simulator import memory, timeline
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.refusals import require
from ascend_overlay.simulator.regions import Region
from ascend_overlay.simulator.timeline import Mark


def pin(tensor: torch.Tensor) -> torch.Tensor:
    """Mark the storage of a new host tensor as pinned."""
    if not tensor.is_cpu:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    CARD.start()
    vars(tensor.untyped_storage())["pinned"] = True
    return tensor


def is_pinned(tensor: torch.Tensor, device: object = None) -> bool:
    """Implement `Tensor.is_pinned`."""
    return tensor.is_cpu and tensor.layout is torch.strided and _has_pinned_storage(tensor)


def pin_memory(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    """Implement `Tensor.pin_memory`."""
    return tensor if is_pinned(tensor) else pin(tensor.clone())


def copies_directly(host: torch.Tensor, device: torch.Tensor) -> bool:
    """Return whether torch_npu can copy between the two with no pageable tensor between them."""
    return host.numel() == device.numel() and host.is_contiguous() and _has_pinned_storage(host)


@dataclass(eq=False)
class _Transfer:
    mark: Mark
    host: torch.Tensor  # held, as torch_npu's allocator holds a freed block until its copies end
    values: torch.Tensor | None  # None once it has finished
    is_upload: bool

    @functools.cached_property
    def region(self) -> Region:
        return Region(self.host)

    def check(self) -> None:
        """Reject an unfinished upload whose source has changed."""
        if self.is_upload and self.values is not None:
            unchanged = torch.equal(_bytes(self.host), _bytes(self.values))
            self.values = self.values if unchanged else None
            require(
                unchanged,
                "a pinned buffer was overwritten before the host had waited for the non-blocking "
                "copy from it. Record an event after the copy, and wait for that first",
            )

    def finish(self) -> None:
        self.check()
        if not self.is_upload and self.values is not None:
            with torch.inference_mode():
                self.host.copy_(self.values)
        self.values = None


def queue_upload(mark: Mark, source: torch.Tensor) -> None:
    """Note that a card may read `source` at any time until the host waits for `mark`."""
    timeline.TRANSFERS.append(_Transfer(mark, source.detach(), source.detach().clone(), True))


def queue_download(mark: Mark, target: torch.Tensor, values: torch.Tensor) -> None:
    """Hold `values` back until the host waits for `mark`. Until then `target` is poisoned."""
    timeline.TRANSFERS.append(_Transfer(mark, target.detach(), values.clone(), False))
    with torch.inference_mode():
        memory.poison(target)


def follow_earlier_copies(host: torch.Tensor, is_upload: bool) -> None:
    """Order a copy on the current stream after the unfinished ones that share its host memory."""
    with timeline.LOCK:
        storage, region = host.untyped_storage(), Region(host)
        for other in timeline.TRANSFERS:
            if not isinstance(other, _Transfer) or other.host.untyped_storage() is not storage:
                continue
            if other.values is None or not region.overlaps(other.region):
                continue
            if is_upload and other.is_upload:
                other.check()
                continue
            require(
                timeline.THREAD.queue.follows(other.mark),
                "a copy on another stream may still be using this host buffer",
            )
            other.finish()


def _has_pinned_storage(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "pinned")


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
