"""Keeps each request's drafts from the step that proposed them to the one that verifies them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.runner.spec_decode.drafter import NO_DRAFT


class Drafts:
    """Holds drafts by slot, on the device and on the host. Those of a card reach the host later.

    Until they do, a placeholder stands for each among the input ids: -1 minus its place in the flat
    table. The card puts the draft there, as it does a token under asynchronous scheduling.
    """

    def __init__(self, device: Device, table: Tensor, vocab_size: int) -> None:
        """`table` is int32 [slots, drafts], on the device."""
        self.table = table
        self.counts = np.zeros(len(table), np.int32)  # a slot's other entries are valid ids too
        self._device, self._vocab_size = device, vocab_size
        self._known = np.zeros(table.shape, np.int32)
        self._copy = torch.zeros(
            table.shape, dtype=table.dtype, device="cpu", pin_memory=not device.is_host
        )
        self._wait: Callable[[], None] | None = None  # for `_copy`, while that is under way

    def put(self, slots: np.ndarray, drafts: Tensor | np.ndarray, limits: np.ndarray) -> None:
        """Keep what a drafter has proposed, up to `limits` drafts of each row."""
        if isinstance(drafts, Tensor) and not self._device.is_host:
            # After an overflow, an argmax may give anything.
            valid = drafts.int().clamp(0, self._vocab_size - 1)
            self.table.index_copy_(0, self._device.upload(slots, torch.int64), valid)
            self._copy.copy_(self.table, non_blocking=True)
            self._wait = self._device.record_model_event().synchronize
            self.counts[slots] = limits
            return
        drafts = np.asarray(drafts)
        self.counts[slots] = np.minimum((drafts != NO_DRAFT).cumprod(axis=1).sum(axis=1), limits)
        self._known[slots] = drafts.clip(0, self._vocab_size - 1)
        if not self._device.is_host:
            self._device.upload_into(self.table, self._known)

    def input_ids(self, slots: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Return the ids to feed for these drafts, with no wait."""
        if self._wait:
            return -1 - (slots * self.table.shape[1] + numbers)
        return self._known[slots, numbers]

    def on_host(self, has_waited: bool = False) -> np.ndarray:
        """Return every slot's drafts. It waits for the card, unless a later copy has arrived."""
        if self._wait:
            if not has_waited:
                self._wait()
            self._known[:], self._wait = self._copy.numpy(), None
        return self._known
