"""Runs the data-parallel engines of a mixture of experts, each in a fork, and steps them together.

As in the harness, an engine has no process of its own, so the same requests make the same batches.

    with lockstep.engines(driver("sim-a2"), model, enable_expert_parallel=True) as call:
        first, second = call.serve([Planned(prompt, {"max_tokens": 8})], [])  # the second is idle
        counts = call(offline.in_workers, offline.take_counters)  # a result for each engine
"""

import faulthandler
import multiprocessing
import os
import signal
import socket
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import NamedTuple
from unittest import mock

import psutil

from ascend_overlay.simulator import counters
from tests.support import offline, stepping

_SECONDS = 120  # for one call, after which the engines count as hung
_pools, _pids = [], []


class Served(NamedTuple):
    answers: list  # of offline.Answer
    steps: list  # each has `is_dummy` and, if they were asked for, the first worker's counters


class Engines:
    """Calling it with a function and its arguments runs that function in all engines at once."""

    def __init__(self, driver, size):
        self._driver, self.size = driver, size

    def __call__(self, function, *args, **kwargs):
        return self.each(function, [args] * self.size, **kwargs)

    def each(self, function, args_by_engine, **kwargs):
        return self._driver(_on_each, function, args_by_engine, kwargs)

    def start(self, model, **options):
        self(start, str(model), options)

    def serve(self, *planned_by_engine, counting=False):
        """Give each engine its list of `stepping.Planned`, and return what each has `Served`."""
        return self.each(_serve, [(planned, counting) for planned in planned_by_engine])


@contextmanager
def forks(driver, size=2, **variables):
    """Yield Engines that are yet to be started."""
    driver(_fork, size, variables)
    try:
        yield Engines(driver, size)
    finally:
        driver(_end)


@contextmanager
def engines(driver, model, size=2, **options):
    with forks(driver, size) as call:
        call.start(model, **options)
        yield call


def _fork(size, variables):
    variables |= {
        "VLLM_ENABLE_V1_MULTIPROCESSING": 0,
        "VLLM_DP_SIZE": size,
        "VLLM_DP_MASTER_IP": "127.0.0.1",
        "VLLM_DP_MASTER_PORT": _free_ports(),
    }
    for rank in range(size):
        _pools.append(ProcessPoolExecutor(1, multiprocessing.get_context("fork")))
        own = variables | {"VLLM_DP_RANK": rank, "VLLM_DP_RANK_LOCAL": rank}
        _pids.append(_pools[-1].submit(_prepare, own).result())


def _free_ports():
    """Return the first of two free ports in a row, as vLLM counts up from it."""
    while True:
        with socket.socket() as first, socket.socket() as second, suppress(OSError):
            first.bind(("127.0.0.1", 0))
            second.bind(("127.0.0.1", first.getsockname()[1] + 1))
            return first.getsockname()[1]


def _prepare(variables):
    import torch

    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    counters.reset()
    return os.getpid()


def _on_each(function, args_by_engine, kwargs):
    pairs = zip(_pools, args_by_engine, strict=True)
    futures = [pool.submit(function, *args, **kwargs) for pool, args in pairs]
    done, hung = wait(futures, _SECONDS, "FIRST_EXCEPTION")
    for future in done:
        future.result()
    for pid in _pids if hung else ():
        os.kill(pid, signal.SIGUSR1)  # prints where it waits
        wait(hung, 1)
    return [future.result(0) for future in futures]


def _end():
    """Kill them, as one may be waiting for another that has failed."""
    while _pids:
        with suppress(psutil.NoSuchProcess):
            engine = psutil.Process(_pids.pop())
            for process in (*engine.children(recursive=True), engine):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    while _pools:
        _pools.pop().shutdown()


def start(model, options):
    """Start one engine. A lone worker lives in its engine's process, which is cheaper."""
    is_lone = options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1) == 1
    offline.start(model, distributed_executor_backend="uni" if is_lone else "mp", **options)


def _serve(planned, counting):
    """Step as vLLM's engine process does: with a dummy step whenever no request has run."""
    from vllm.config import ParallelConfig

    engine = offline.newest().llm_engine
    core, group = engine.engine_core.engine_core, engine.dp_group
    step_fn, ran, steps = core.step_fn, [], []

    def step():
        outputs, has_run = step_fn()
        ran.append(has_run)
        return outputs, has_run

    def finish_step(is_busy=True):
        if is_dummy := not any(ran):
            core.execute_dummy_batch()
        ran.clear()
        counts = offline.in_workers(offline.take_counters)[0] if counting else {}
        steps.append(counts | {"is_dummy": is_dummy})
        return ParallelConfig.has_unfinished_dp(group, is_busy)

    if counting:
        offline.in_workers(offline.take_counters)
    with mock.patch.object(core, "step_fn", step), mock.patch.object(engine, "dp_group", None):
        outputs = stepping.serve(planned, finish_step)
    while finish_step(is_busy=False):
        pass
    return Served([offline.answer(output) for output in outputs], steps)
