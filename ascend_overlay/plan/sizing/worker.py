"""Runs the overlay's worker on shapes only, as the first rank of one pipeline stage.

What this changes in the overlay's own modules lasts for a fork that serves nothing.
"""

import gc
import logging
import multiprocessing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ascend_overlay.devices.op import Candidate, K, Op, S
from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.verification.confirm import KernelResolver
from ascend_overlay.logger import logger
from ascend_overlay.runner.attention.base import Columns
from ascend_overlay.runner.distributed import consensus, exchange_choice
from ascend_overlay.runner.graphs import capture
from ascend_overlay.runner.graphs.example import Example
from ascend_overlay.runner.graphs.npu_graph import NpuGraphRunner
from ascend_overlay.runner.prompt_embeds import PromptEmbeds
from ascend_overlay.runner.sample import start_up
from ascend_overlay.runner.spec_decode import draft_graphs
from ascend_overlay.runner.worker import OverlayWorker
from ascend_overlay.simulator import absent_peers, counters, shapes_only
from ascend_overlay.simulator.card import CARD

_MADE_UP = "In the warm-up"  # starts the warning of an overflow, which needs the real weights


class StageSizes(NamedTuple):
    weight_bytes: int
    loading_bytes: int  # the most that the card held while the weights loaded
    kernels: dict[str, str]
    graphs: list[int]
    step_bytes: int
    warnings: list[str]


@dataclass
class Stage:
    """Takes the executor's calls for one pipeline stage, in that stage's fork."""

    config: VllmConfig
    number: int
    memory_bytes: int
    folder: str  # in which the stages meet

    def call(self, method: str | Callable[..., object], args: Any, kwargs: Any) -> object:
        if method == "start":
            self._start()
            return None
        result = run_method(self._worker, method, args, kwargs)
        return result.get_output() if isinstance(result, AsyncModelRunnerOutput) else result

    def _start(self) -> None:
        parallel, store = self.config.parallel_config, str(Path(self.folder, "store"))
        ranks = range(0, parallel.world_size, parallel.tensor_parallel_size)
        rank = ranks[self.number]
        CARD.settings = replace(CARD.settings, memory_bytes=self.memory_bytes)
        if (world_size := parallel.world_size_across_dp) > 1:
            absent_peers.join(rank, world_size, ranks, torch.distributed.FileStore(store, -1))
            vars(consensus)["_require_working_collectives"] = _nothing
        _do_without_comparisons()
        _capture_only_the_ends()
        torch.compiler.set_stance("force_eager")  # vLLM compiles parts of its sampler
        torch.manual_seed(0)
        shapes_only.begin()
        self._worker = WorkerWrapperBase(rpc_rank=0, global_rank=rank)
        options = {
            "vllm_config": self.config,
            "local_rank": 0,
            "rank": rank,
            "distributed_init_method": f"file://{store}",
            "is_driver_worker": True,
            "shared_worker_lock": multiprocessing.Lock(),
        }
        self._worker.init_worker([options])
        self._worker.init_device()
        self._worker.load_model()
        current_platform.update_block_size_for_backend(self.config)


class PlannedWorker(OverlayWorker):
    """Measures what the overlay's worker does."""

    _steps_to_go: int | None = None

    def _make_resolver(self) -> KernelResolver:
        return _ComputingResolver(current_device())

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self._log = BufferingHandler(capacity=10**6)
        self._log.setLevel(logging.WARNING)
        logger.addHandler(self._log)
        CARD.may_overfill = True
        super().load_model(load_dummy_weights=load_dummy_weights)
        CARD.may_overfill = False
        gc.collect()  # a draft's own embedding, once it has the target's
        self._loaded = CARD.allocated, counters.TALLY.peak_memory

    def count_step(self, number: int) -> None:
        """Count the bytes of the step that has this number, where the next one has 1."""
        self._steps_to_go = number

    def has_counted(self) -> bool:
        return self._steps_to_go == 0

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if self._steps_to_go and scheduler_output.total_num_scheduled_tokens:
            self._steps_to_go -= 1
            CARD.takes_shortcuts = not self.has_counted()
            counters.reset()
        return super().execute_model(scheduler_output)

    def sizes(self) -> StageSizes:
        runner, moved = self.model_runner, counters.TALLY.bytes_read + counters.TALLY.bytes_written
        return StageSizes(
            *self._loaded,
            kernels=runner.resolver.names(),
            graphs=list(getattr(runner.graph_runner, "sizes", ())),
            step_bytes=moved.total() if self.has_counted() else 0,
            warnings=[x.getMessage() for x in self._log.buffer if _MADE_UP not in str(x.msg)],
        )


class _ComputingResolver(KernelResolver):
    """Runs the kernels' trials with real values, so that it chooses as a server does."""

    def _choose(self, op: Op[S, K], shape: S) -> Candidate[K]:
        with shapes_only.computing():
            return super()._choose(op, shape)


def _do_without_comparisons() -> None:
    """Let the trials pass whose values are made up. They still run, within the chip's limits."""
    for module in capture, draft_graphs, start_up:
        vars(module)["require_agreement"] = _nothing
    vars(start_up)["_require_close"] = _nothing
    vars(exchange_choice)["largest_error"] = lambda outcome: 0
    PromptEmbeds.confirm = _nothing  # type: ignore[method-assign]
    on_example = NpuGraphRunner._on_example

    def run_once(
        runner: NpuGraphRunner,
        example: Example,
        inputs: Columns,
        run: Callable[[], Tensor],
        huge: bool = False,
    ) -> Tensor:
        """Run the eager step on an example, and take its result for the replays' too."""
        if "result" not in vars(example):
            vars(example)["result"] = on_example(runner, example, inputs, run, huge)
        result: Tensor = vars(example)["result"]
        return result

    NpuGraphRunner._on_example = run_once  # type: ignore[method-assign,assignment]


def _capture_only_the_ends() -> None:
    """Let the smallest and the largest graph stand for the others, which take most of the time.

    The largest meets the operators' limits first, and the others fit in its memory.
    """
    capture_all = NpuGraphRunner._capture_all

    def capture_ends(runner: NpuGraphRunner, sizes: Sequence[int]) -> str | None:
        return capture_all(runner, sorted({sizes[0], sizes[-1]}))

    NpuGraphRunner._capture_all = capture_ends  # type: ignore[method-assign,assignment]


def _nothing(*args: object, **kwargs: object) -> None:
    return None
