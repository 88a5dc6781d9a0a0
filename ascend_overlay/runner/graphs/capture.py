"""Graphs for a few batch sizes. None is trusted before it has agreed with its function."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from ascend_overlay.devices.interface import Device, Graph
from ascend_overlay.devices.verification.confirm import summary
from ascend_overlay.logger import logger

_SIZES = (1, 2, 4, 8, 16, 32, 64)


class TrialError(Exception):
    """The same on every worker of a group."""


def capture_sizes(config: Any, device: Device, most: int | None = None) -> list[int]:
    """Empty if nothing is to be replayed. `most` limits how many there are."""
    compilation, scheduler = config.compilation_config, config.scheduler_config
    if config.model_config.enforce_eager or not device.replays_graphs:
        return []
    largest = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens)
    largest = min(largest, compilation.max_cudagraph_capture_size or largest)
    asked = compilation.cudagraph_capture_sizes
    sizes = sorted({min(size, largest) for size in asked or _SIZES if size > 0})
    if most is None or len(sizes) <= most:
        return sizes
    # Evenly among them, and the largest always.
    kept = [sizes[len(sizes) * number // most - 1] for number in range(1, most + 1)]
    if asked:
        logger.warning("Across workers, the %s captures %d sizes: %s.", device.name, most, kept)
    return kept


def size_for(rows: int, sizes: Sequence[int]) -> int | None:
    return next((size for size in sizes if size >= rows), None)


class Graphs(dict[Hashable, Graph]):
    """They share their working memory, so a result must be used before another is replayed."""

    def __init__(self, device: Device, tolerance: float) -> None:
        super().__init__()
        self._record, self._tolerance = run_on_all_ranks(device.recorder), tolerance

    def add(self, key: Hashable, function: Callable[[], Tensor], vary: Callable[[], None]) -> None:
        """`vary` sets inputs that differ from the present ones, the same at each call."""
        run_on_all_ranks(
            function
        )  # operators set themselves up in a first call, which no graph can hold
        graph = run_on_all_ranks(lambda: self._record(function))
        run_on_all_ranks(vary)
        run_on_all_ranks(graph.replay)
        found = graph.result.cpu()
        run_on_all_ranks(vary)
        run_on_all_ranks(lambda: require_agreement(found, function(), self._tolerance))
        self[key] = graph


def require_agreement(found: Tensor, expected: Tensor, tolerance: float) -> None:
    found, expected = found.cpu().float(), expected.cpu().float()
    allowed = tolerance * float(expected.nan_to_num(0, 0, 0).abs().max())
    close = found.shape == expected.shape and torch.allclose(found, expected, 0, allowed, True)
    if not close:
        raise TrialError("a replay differs from the eager step")


def run_on_all_ranks(attempt: Callable[[], Any]) -> Any:
    """Fails on all workers if on one, which would else be missing from the next collective."""
    result, fault = None, ""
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
    return result
