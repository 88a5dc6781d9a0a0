"""Simulates `torch_npu.profiler`. A trace holds launch counts, and no timings."""

import json
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from pathlib import Path

from ascend_overlay.simulator import timeline
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.refusals import require

ProfilerActivity = Enum("ProfilerActivity", "CPU NPU")
ProfilerAction = Enum("ProfilerAction", "NONE WARMUP RECORD RECORD_AND_SAVE")
_RECORDING = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)


@dataclass
class schedule:
    """Gives each step its action. Unlike torch's, it takes `active` before `warmup`."""

    wait: int
    active: int
    warmup: int = 0
    repeat: int = 0
    skip_first: int = 0
    skip_first_wait: int = 0

    def __call__(self, step: int) -> ProfilerAction:
        actions = [ProfilerAction.NONE] * self.wait + [ProfilerAction.WARMUP] * self.warmup
        actions += [ProfilerAction.RECORD] * (self.active - 1) + [ProfilerAction.RECORD_AND_SAVE]
        skipped = self.wait if self.skip_first_wait else 0
        cycle, place = divmod(step - self.skip_first + skipped, len(actions))
        is_idle = step < self.skip_first or 0 < self.repeat <= cycle
        return ProfilerAction.NONE if is_idle else actions[place]


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[["profile"], None]:
    """Return a callback that writes a session's launch counts to a new trace folder."""

    def write(session: "profile") -> None:
        time = datetime.now().strftime("%Y%m%d%H%M%S%f")
        name = f"{worker_name or socket.gethostname()}_{os.getpid()}_{time}_ascend_pt"
        (folder := Path(dir_name or ".", name)).mkdir(parents=True)
        (folder / "simulated_launches.json").write_text(json.dumps(session.launches))

    return write


class profile:
    """Counts the launches of the steps that its schedule records."""

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[["profile"], None] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: object = None,
        execution_trace_observer: object = None,
        custom_trace_id_callback: Callable[[], str] | None = None,
        use_cuda: bool | None = None,
    ) -> None:
        chosen = set(activities or ProfilerActivity)
        require(chosen <= set(ProfilerActivity), "the profiler takes torch_npu's own activities")
        CARD.start()
        self._records_card = ProfilerActivity.NPU in chosen
        self._action_at = schedule or (lambda step: ProfilerAction.RECORD)
        self._on_trace_ready = on_trace_ready
        self._step = 0
        self._counts_before: Counter[str] | None = None  # while it records
        self.launches: Counter[str] = Counter()

    def start(self) -> None:
        self._begin_if_due()

    def step(self) -> None:
        if self._action_at(self._step) is ProfilerAction.RECORD_AND_SAVE:
            self.stop()
        self._step += 1
        self._begin_if_due()

    def stop(self) -> None:
        before = self._counts_before
        self._counts_before = None
        if before is None:
            return
        if self._records_card:
            timeline.wait_for_card()
            self.launches = TALLY.launches + TALLY.replayed - before
        if self._on_trace_ready:
            self._on_trace_ready(self)

    def _begin_if_due(self) -> None:
        if self._counts_before is None and self._action_at(self._step) in _RECORDING:
            self._counts_before = TALLY.launches + TALLY.replayed
