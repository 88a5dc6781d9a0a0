"""Lets the workers of a tensor-parallel group agree on whether a start-up trial failed."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
from vllm.distributed import get_tp_group

from ascend_overlay.devices.verification.confirm import summary

T = TypeVar("T")


class TrialError(Exception):
    """Says why a trial failed. `run_on_all_ranks` raises the same on every worker."""


def run_on_all_ranks(attempt: Callable[[], T]) -> T:
    """Run `attempt`, and raise TrialError on every worker if it raised on any.

    A worker that gave up alone would be missing from the others' next collective.
    """
    result = None
    fault = ""
    try:
        result = attempt()
    except TrialError as error:
        fault = str(error)
    except Exception as error:  # CANN before 9.0 cannot capture, and raises what it likes
        fault = summary(error)
    group = get_tp_group()
    faults = [fault] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(faults, fault, group=group.cpu_group)
    if any(faults):
        raise TrialError(next(filter(None, faults)))
    return cast(T, result)
