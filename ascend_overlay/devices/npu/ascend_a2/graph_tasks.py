"""Lets a graph hold operators that take their lengths on the host, where a capture freezes them.

Each such call is captured as a task, behind a wait for an event. A replay stops there until a
second stream has given the task this step's lengths, and recorded the event.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Graph
from ascend_overlay.devices.npu import atb, graphs

Arguments = dict[str, object]


class HostLengths(ABC):
    """Calls one such operator for each layer of a step, with the step's context lengths.

    In a graph, `batch.context_lens` must be the array that is overwritten before each replay.
    """

    def __init__(self, batch: Batch) -> None:
        self._context_lens = batch.context_lens
        self.arguments = self._lengths()  # those that an update replaces

    @abstractmethod
    def _lengths(self) -> Arguments:
        """Return the operator's argument for the present lengths."""

    @abstractmethod
    def reserve(self, args: Sequence[object], kwargs: Arguments, capturer: "Capturer") -> None:
        """Prepare the workspace that a captured call with these arguments will need."""

    def temporaries(self) -> Arguments:
        """Allocate the arguments that serve the present lengths alone."""
        return {}

    def refresh(self) -> None:
        """Read the lengths again, once for all layers."""
        self.arguments |= self._lengths()

    def _launch(self, operator: Callable[..., object], *args: object, **kwargs: object) -> None:
        if (tasks := _TASKS.get()) is None:
            operator(*args, **kwargs, **self.arguments)
        else:
            tasks.add(self, operator, args, kwargs)


class FusedOperator(NamedTuple):
    """Names one version of CANN's fused attention."""

    out: Callable[..., object]
    max_workspace: Callable[..., Tensor]
    lengths_name: str


def fused_v2() -> FusedOperator:
    """Return the version that takes sinks, and MLA in int8. An older torch_npu lacks it."""
    return FusedOperator(
        out=torch_npu.npu_fused_infer_attention_score_v2.out,
        max_workspace=torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace,
        lengths_name="actual_seq_kvlen",
    )


class FusedAttention(HostLengths):
    """Calls the fused operator, whose largest workspace serves any lengths."""

    def __init__(self, batch: Batch, operator: FusedOperator | None = None) -> None:
        self._operator = operator or FusedOperator(
            torch_npu.npu_fused_infer_attention_score.out,
            torch_npu._npu_fused_infer_attention_score_get_max_workspace,
            "actual_seq_lengths_kv",
        )
        super().__init__(batch)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor | None = None,
        /,
        **others: object,
    ) -> None:
        """Attend into `out`. Every tensor must be contiguous, as a task is a single launch."""
        lse = out.new_empty(1, dtype=torch.float32) if lse is None else lse
        self._launch(self._operator.out, query, key, value, out=[out, lse], **others)

    def _lengths(self) -> Arguments:
        return {self._operator.lengths_name: self._context_lens.tolist()}

    def reserve(self, args: Sequence[object], kwargs: Arguments, capturer: "Capturer") -> None:
        others = {name: value for name, value in kwargs.items() if name != "out"}
        workspace = self._operator.max_workspace(*args, **others, **self._lengths())
        self.arguments["workspace"] = capturer.shared_workspace(workspace)


class PagedAttention(HostLengths):
    """Calls ATB's decode operator, whose workspace depends on the lengths."""

    def __call__(self, **arguments: object) -> None:
        self._launch(torch_npu._npu_paged_attention, **arguments)

    def _lengths(self) -> Arguments:
        return {"context_lens": atb.host_lengths(self._context_lens)}

    def reserve(self, args: Sequence[object], kwargs: Arguments, capturer: "Capturer") -> None:
        self._allocate = partial(torch_npu._npu_paged_attention_get_workspace, **kwargs)

    def temporaries(self) -> Arguments:
        return {"workspace": self._allocate(**self.arguments)}


class _Task(NamedTuple):
    call: Callable[..., object]  # holds the layer's query and output, so no later layer reuses them
    lengths: HostLengths
    handle: object
    event: torch_npu.npu.ExternalEvent


class _Tasks(list[_Task]):
    """Holds the tasks of one graph, in the order of its layers."""

    def __init__(self, capturer: "Capturer") -> None:
        super().__init__()
        self._capturer = capturer
        self._lengths: list[HostLengths] = []

    def add(
        self,
        lengths: HostLengths,
        operator: Callable[..., object],
        args: Sequence[object],
        kwargs: Arguments,
    ) -> None:
        """Capture one call as a task."""
        if lengths not in self._lengths:
            lengths.reserve(args, kwargs, self._capturer)
            self._lengths.append(lengths)
        call, temporaries = partial(operator, *args, **kwargs), lengths.temporaries()
        stream, event = torch_npu.npu.current_stream(), torch_npu.npu.ExternalEvent()
        event.wait(stream)
        event.reset(stream)
        torch_npu.npu.graph_task_group_begin(stream)
        try:
            call(**lengths.arguments, **temporaries)
        finally:
            handle = torch_npu.npu.graph_task_group_end(stream)
        self.append(_Task(call, lengths, handle, event))

    def replay(self, launch: Callable[[], None]) -> None:
        """Launch the graph, and update its tasks while its first layers run."""
        stream, main = self._capturer.stream, self._capturer.model_stream
        stream.wait_stream(main)  # an earlier replay may still need the old lengths
        launch()
        done = 0
        arguments: dict[HostLengths, Arguments] = {}
        self._capturer.in_use.append(arguments)
        try:
            torch_npu.npu.set_stream(stream)
            for lengths in self._lengths:
                lengths.refresh()
                arguments[lengths] = lengths.arguments | lengths.temporaries()
            for call, lengths, handle, event in self:
                torch_npu.npu.graph_task_update_begin(stream, handle)
                try:
                    call(**arguments[lengths])
                finally:
                    torch_npu.npu.graph_task_update_end(stream)
                event.record(stream)
                done += 1
            # Only now, as a task whose update fails runs with its old workspace. The memory returns
            # to the updates' stream, which has waited for the replays that used it.
            del self._capturer.in_use[:-1]
        finally:
            torch_npu.npu.set_stream(main)
            # After an error, which ends the step, the card would wait for these for ever.
            for task in self[done:]:
                task.event.record(stream)


_TASKS: ContextVar[_Tasks | None] = ContextVar("graph_tasks", default=None)


class Capturer:
    """Captures graphs that share their working memory, and one stream for their updates."""

    def __init__(self) -> None:
        self.stream = torch_npu.npu.Stream()
        self.model_stream = torch_npu.npu.current_stream()  # which is slow to ask for in a step
        self.in_use: list[object] = []  # keeps the latest replay's workspaces alive
        self._pool = torch_npu.npu.graph_pool_handle()
        self._workspace: Tensor | None = None

    def __call__(self, function: Callable[[], Tensor]) -> Graph:
        tasks = _Tasks(self)
        token = _TASKS.set(tasks)
        try:
            graph = graphs.capture(self._pool, function)
        finally:
            _TASKS.reset(token)
        if not tasks:
            return graph
        return Graph(partial(tasks.replay, graph.replay), graph.result, num_updates=len(tasks))

    def shared_workspace(self, needed: Tensor) -> Tensor:
        """Return a workspace as large as `needed`. Tasks run one at a time, so all may share it."""
        if self._workspace is None or self._workspace.nbytes < needed.nbytes:
            self._workspace = needed
        return self._workspace
