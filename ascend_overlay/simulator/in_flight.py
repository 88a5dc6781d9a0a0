"""Holds back non-blocking copies to the host until something waits for the card."""

import threading

import torch

_lock = threading.Lock()
_copies: list[tuple[int, torch.Tensor, torch.Tensor]] = []
_queued = 0


def queue(target: torch.Tensor, values: torch.Tensor) -> None:
    """Queue a copy of `values`, as they are now, into the host tensor `target`."""
    global _queued
    with _lock:
        _queued += 1
        _copies.append((_queued, target, values.clone()))


def mark() -> int:
    """Return the current position in the queue, for `deliver`."""
    return _queued


def deliver(until: int | None = None) -> None:
    """Complete the copies that were queued before the mark `until`, or all of them."""
    with _lock:
        while _copies and (until is None or _copies[0][0] <= until):
            _, target, values = _copies.pop(0)
            with torch.inference_mode():
                target.copy_(values)
