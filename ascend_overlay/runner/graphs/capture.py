"""Captures graphs for a few batch sizes. None is trusted before it has agreed with its function."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from vllm.config import VllmConfig

from ascend_overlay.devices.interface import Device, Graph
from ascend_overlay.devices.kernels import MAX_REQUESTS
from ascend_overlay.logger import logger
from ascend_overlay.math_utils import cdiv
from ascend_overlay.runner.attention.base import decode_query_len
from ascend_overlay.runner.distributed.consensus import TrialError, run_on_all_ranks

_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
# A card has 1,024 streams or more. A graph takes one, or three with collectives, and the sampler
# has several graphs for each size.
_MAX_SIZES = 64

Key = TypeVar("Key", bound=Hashable)


def capture_sizes(
    config: VllmConfig, device: Device, most: int | None = None, limit: int | None = None
) -> list[int]:
    """Return the numbers of requests to capture graphs for: at `most` so many, up to `limit`."""
    compilation, scheduler = config.compilation_config, config.scheduler_config
    if config.model_config.enforce_eager or not device.replays_graphs:
        return []
    query_len = decode_query_len(config)  # vLLM's flags count tokens
    num_tokens = min(scheduler.max_num_batched_tokens, MAX_REQUESTS)
    num_tokens = min(num_tokens, compilation.max_cudagraph_capture_size or num_tokens)
    largest = min(scheduler.max_num_seqs, num_tokens // query_len, limit or num_tokens)
    if not largest:
        return []
    asked = [cdiv(size, query_len) for size in compilation.cudagraph_capture_sizes or ()]
    sizes = sorted({min(size, largest) for size in asked or _SIZES if size > 0})
    most = most or _MAX_SIZES
    if len(sizes) <= most:
        return sizes
    # At even ratios, which bounds the padding, and the largest always.
    goals = (round(sizes[-1] ** (number / most)) for number in range(1, most + 1))
    kept = sorted({padded_size(goal, sizes) or sizes[-1] for goal in goals})
    if asked:
        logger.warning("The %s captures at most %d sizes here: %s.", device.name, most, kept)
    return kept


def padded_size(num_reqs: int, sizes: Sequence[int]) -> int | None:
    """Return the least of the ascending `sizes` that holds so many requests, if one does."""
    return next((size for size in sizes if size >= num_reqs), None)


class Graphs(dict[Key, Graph]):
    """Holds graphs that share their working memory, so a result lasts until the next replay."""

    def __init__(self, device: Device, tolerance: float) -> None:
        super().__init__()
        self._capture = run_on_all_ranks(device.graph_capturer)
        self._tolerance = tolerance

    def capture(self, function: Callable[[], Tensor]) -> Graph:
        """Capture a function that has run before, or raise TrialError. Nothing is compared."""
        return run_on_all_ranks(lambda: self._capture(function))

    def add(self, key: Key, function: Callable[[], Tensor], set_inputs: Callable[[], None]) -> None:
        """Capture `function`, and compare a replay with it, or raise TrialError.

        `set_inputs` sets inputs that differ from the present ones, the same at each call.
        """
        run_on_all_ranks(function)  # operators set themselves up in a call that no graph can hold
        graph = self.capture(function)
        run_on_all_ranks(set_inputs)
        run_on_all_ranks(graph.replay)
        found = graph.result.cpu()
        run_on_all_ranks(set_inputs)
        run_on_all_ranks(lambda: require_agreement(found, function(), self._tolerance))
        self[key] = graph


def require_agreement(found: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raise TrialError unless the two agree within `tolerance` of the largest expected value."""
    found, expected = found.cpu().float(), expected.cpu().float()
    allowed = tolerance * float(expected.nan_to_num(0, 0, 0).abs().max())
    is_close = found.shape == expected.shape and torch.allclose(
        found, expected, rtol=0, atol=allowed, equal_nan=True
    )
    if not is_close:
        raise TrialError("a replay differs from the eager step")
