"""The runner's own time on the host in a decode step of 256 requests, with the model left out.

Timers around each function give its own time, less that of the timed ones it calls. The engines
of both lengths run side by side and take turns, so that a change in the machine's load meets both.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from benchmarks.engines import device_parser, driver, tiny_engine
from benchmarks.targets import ratios, report
from tests.support import offline
from tests.support.models import random_prompts

BATCH = 256
LENGTHS = 2048, 131072
ROUNDS = 5
NOISE = 1.1
KINDS = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.8, "top_k": 20, "top_p": 0.9}}
OURS, VLLMS, SAMPLERS, MODEL = "ours", "vLLM's", "the sampler's", "the model"


class _Timers:
    def __init__(self) -> None:
        self.spent: Counter[str] = Counter()
        self._inner = [0.0]

    def around(self, owner: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._inner.append(0.0)
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                took = time.perf_counter() - start
                self.spent[owner] += took - self._inner.pop()
                self._inner[-1] += took

        return timed

    def put(self, owner: str, holder: Any, *names: str) -> None:
        for name in names:
            setattr(holder, name, self.around(owner, getattr(holder, name)))


def _instrument(worker: Any) -> None:
    from vllm import _cpu_ops

    from ascend_overlay.devices import sampling
    from ascend_overlay.devices.selection import current_device
    from ascend_overlay.runner import host_ops
    from ascend_overlay.runner.attention.paged import PagedMetadataBuilder
    from ascend_overlay.runner.sample import report

    runner, timers, worker.steps = worker.model_runner, _Timers(), []

    def on_card(function: Callable[..., Any]) -> Callable[..., Any]:
        def finished(*args: Any) -> Any:
            result = function(*args)
            current_device().synchronize()  # or a later copy would be charged with the wait
            return result

        return timers.around(MODEL, finished)

    for graphs in runner.graph_runner.graphs, runner.sampler.card.graphs:
        graphs.update({key: x._replace(replay=on_card(x.replay)) for key, x in graphs.items()})
    logits_of = runner.get_model().compute_logits
    runner.get_model().compute_logits = on_card(lambda states: logits_of(states).float())
    runner.sampler.card._row_max_abs = on_card(runner.sampler.card._row_max_abs)
    for name in "mask_non_finite", "choose", "report":
        setattr(sampling, name, on_card(getattr(sampling, name)))

    timers.put(VLLMS, type(runner).__base__, "execute_model", "prepare_inputs", "sample_tokens")
    timers.put(VLLMS, runner.block_tables, "gather_block_tables", "compute_slot_mappings")
    timers.put(OURS, _cpu_ops, *host_ops.__all__)
    timers.put(OURS, PagedMetadataBuilder, "build")
    timers.put(OURS, runner.model, "forward")
    timers.put(OURS, runner, "prepare_attn")
    timers.put(OURS, runner.sampler.card, "prepare", "sample")  # its copies
    timers.put(SAMPLERS, runner, "prepare_inputs", "sample", "sample_tokens")
    timers.put(SAMPLERS, report.ReportReader, "__call__")
    timers.put(SAMPLERS, sampling, "mode_for")
    execute, sample = runner.execute_model, runner.sample_tokens

    def execute_model(scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        timers.spent.clear()
        worker.is_full = list(scheduled.num_scheduled_tokens.values()) == [1] * BATCH
        return execute(scheduled, *args, **kwargs)

    def sample_tokens(grammar: Any) -> Any:
        output = sample(grammar)
        if worker.is_full:
            worker.steps.append([timers.spent[owner] for owner in (OURS, VLLMS, SAMPLERS)])
        return output

    runner.execute_model, runner.sample_tokens = execute_model, sample_tokens


def _medians(worker: Any) -> list[float]:
    steps, worker.steps = worker.steps, []
    return [statistics.median(column) for column in zip(*steps, strict=True)]


def _round(call: Any, options: dict[str, Any]) -> list[float]:
    each = [options | {"max_tokens": 24}] * BATCH
    call(offline.generate_each, random_prompts([8] * BATCH, seed=0), each)
    return call(offline.in_worker, _medians)


def _has_graphs() -> bool:
    from ascend_overlay.devices.selection import current_device

    return current_device().replays_graphs


def main() -> None:
    device = device_parser(__doc__).parse_args().device
    with driver(device) as call:
        device = device if call(_has_graphs) else "sim-310p"
    print(f"Host time of a replayed step of {BATCH} requests, on {device}")
    options = {"max_num_seqs": BATCH, "cudagraph_capture_sizes": [BATCH]}
    with ExitStack() as stack:
        calls = [stack.enter_context(driver(device)) for _ in LENGTHS]
        for call, length in zip(calls, LENGTHS, strict=True):
            stack.enter_context(tiny_engine(call, "long", {}, max_model_len=length, **options))
            call(offline.in_worker, _instrument)
        for kind, sampling in KINDS.items():
            rounds = [[_round(call, sampling) for call in calls] for _ in range(ROUNDS)]
            short, long = zip(*rounds, strict=True)
            ours, theirs, samplers = zip(*short, strict=True)
            share, text = ratios(ours, theirs)
            times = " to ".join(f"{1e3 * statistics.median(x):.2f}" for x in (ours, theirs))
            report(f"{kind}: our time to vLLM's", f"{text}, {times} ms", "at most 1", share <= 1)
            print(f"{kind}: the sampler's own, beside that: {ratios(samplers, theirs)[1]}")
            growth, text = ratios([sum(x) for x in long], [sum(x) for x in short])
            figure = f"{kind}: at --max-model-len {LENGTHS[1]} to {LENGTHS[0]}"
            report(figure, text, f"1, or within {NOISE}", growth <= NOISE)


if __name__ == "__main__":
    # Under its own name, so that the workers can find its functions.
    from benchmarks import host_time

    host_time.main()
