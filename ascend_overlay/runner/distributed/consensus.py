"""Lets the workers that share collectives agree on whether a start-up trial failed.

A worker that fails may leave the others inside a collective, where no message reaches them. Then
there is no falling back, and start-up ends.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from vllm.distributed import get_dp_group, get_ep_group, get_tp_group

from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.verification.confirm import summary
from ascend_overlay.errors import OverlayError
from ascend_overlay.logger import logger
from ascend_overlay.refusal_relay import sending

if TYPE_CHECKING:
    from vllm.distributed import GroupCoordinator

T = TypeVar("T")

TRIAL_SECONDS = 600  # for one part of a trial, on all workers
AFTER_FAULT_SECONDS = 60  # for the others to finish a part that has failed on this worker
_ADVICE = (
    "Check the links between the cards, and that every host has the same driver, CANN and "
    "torch-npu. --enforce-eager leaves out the trials of graphs."
)


class TrialError(Exception):
    """Says why a trial failed. `run_on_all_ranks` raises the same on every worker."""


def workers_in_step() -> "GroupCoordinator":
    """Return the workers of this pipeline stage, in all engines that exchange tokens."""
    return get_ep_group() if get_dp_group().world_size > 1 else get_tp_group()


def run_on_all_ranks(attempt: Callable[[], T], advice: str = _ADVICE) -> T:
    """Run `attempt`, and raise TrialError on every worker if it raised on any.

    A worker that gave up alone would be missing from the others' next collective. `advice` ends
    the message with which start-up stops, if the workers cannot all get to the attempt's end.
    """
    group = workers_in_step()
    if group.world_size == 1:
        result, fault = _outcome(attempt)
        faults = [fault]
    else:
        result, faults = _on_several(group, attempt, advice)
    if any(faults):
        raise TrialError(next(filter(None, faults)))
    return cast(T, result)


@contextmanager
def ending_start_up_on_fault() -> Iterator[None]:
    """Make any error a start-up error, which ends the process, if other workers may be waiting.

    vLLM would report it only once it had the answers of those.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, OverlayError) or workers_in_step().world_size == 1:
            raise
        logger.exception("A step failed at start-up.")
        raise OverlayError(f"A step failed at start-up, with {summary(error)}. {_ADVICE}") from None


def _outcome(attempt: Callable[[], T]) -> tuple[T | None, str]:
    try:
        return attempt(), ""
    except TrialError as error:
        return None, str(error)
    except Exception as error:  # CANN before 9.0 cannot capture, and raises what it likes
        return None, summary(error)


def _on_several(
    group: "GroupCoordinator", attempt: Callable[[], T], advice: str
) -> tuple[T | None, list[str]]:
    """Return this worker's result, and the fault of each."""

    def to_its_end() -> T:
        result = attempt()
        current_device().synchronize()  # a collective that nobody joins shows only here
        return result

    def share(fault: str) -> list[str]:
        faults = [fault] * group.world_size
        torch.distributed.all_gather_object(faults, fault, group=group.cpu_group)
        if any(faults):
            _require_working_collectives()
        return faults

    group.barrier()  # before the time counts, as hosts may finish loading weights far apart
    worker = f"worker {group.rank_in_group} of the {group.world_size} that share collectives"
    with _deadline(TRIAL_SECONDS, f"A start-up trial has not ended on {worker}", advice):
        result, fault = _outcome(to_its_end)
        trouble = f"A start-up trial failed on {worker} ({fault or 'another worker failed first'})"
        waited = AFTER_FAULT_SECONDS if fault else TRIAL_SECONDS
        with _deadline(waited, f"{trouble}, and the others are still inside a collective", advice):
            faults, lost = _outcome(lambda: share(fault))
    if faults is None:
        raise OverlayError(f"{trouble}, and collectives no longer work ({lost}). {advice}")
    return result, faults


def _require_working_collectives() -> None:
    """Check that no group has timed out, or has a collective left that only some have called."""
    for group in get_tp_group(), get_dp_group(), workers_in_step():
        own = torch.tensor([float(group.rank_in_group)], device="cpu")
        found = group.all_gather(own.to(current_device().torch_device), 0).tolist()
        if found != list(range(group.world_size)):
            raise TrialError(f"gathering the workers' numbers gives {found}")


@contextmanager
def _deadline(seconds: float, trouble: str, advice: str) -> Iterator[None]:
    """End the process with a start-up error if the body takes longer, as nothing interrupts it."""

    def end() -> None:
        message = f"{trouble} after {seconds} s. {advice}"
        try:
            logger.error("%s", message)
            with sending():
                raise OverlayError(message)
        finally:
            os._exit(1)

    timer = threading.Timer(seconds, end)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
