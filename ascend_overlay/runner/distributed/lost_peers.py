"""Stops every data-parallel engine of a mixture of experts when one of them is lost.

Each step needs all of them, and a collective waits for a frozen peer for half an hour.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from ascend_overlay.logger import logger
from ascend_overlay.runner.distributed.heartbeat import Heartbeat, Roster
from ascend_overlay.settings import PEER_TIMEOUT, read_settings

if TYPE_CHECKING:
    from vllm.v1.engine.core import DPEngineCoreProc
    from vllm.v1.worker.worker_base import WorkerBase


@contextmanager
def watching_peers(engine: "DPEngineCoreProc") -> Iterator[None]:
    """Give the engine and its workers a heartbeat, in the store through which the engines met."""
    workers = range(engine.vllm_config.parallel_config.world_size)
    names = [_name(rank, worker) for rank in range(engine.dp_size) for worker in (None, *workers)]
    store, timeout = engine.dp_store, read_settings().peer_timeout
    roster = Roster(store.host, store.port, names, timeout)
    heartbeat = Heartbeat(roster, _name(engine.dp_rank), partial(_stop_engine, engine, timeout))
    try:
        engine.collective_rpc(_start_in_worker, args=(roster, engine.dp_rank, os.getpid()))
        yield
    finally:
        heartbeat.stop()


def _name(dp_rank: int, worker: int | None = None) -> str:
    return f"engine {dp_rank}" if worker is None else f"worker {worker} of engine {dp_rank}"


def _stop_engine(engine: "DPEngineCoreProc", timeout: float, lost: str) -> None:
    """Fail the engine's requests and end it, from a thread, as its own may be in a collective."""
    if not engine.is_running():  # it is shutting down, and a peer may have been quicker
        return
    logger.error(
        "Data-parallel %s has ended, or has been silent for %g s (%s). No engine can step without "
        "it, so this one stops. Restart all of the deployment's servers.",
        lost,
        timeout,
        PEER_TIMEOUT,
    )
    try:
        engine._send_engine_dead()
        engine.model_executor.shutdown()
    finally:
        os._exit(1)


def _start_in_worker(worker: "WorkerBase", roster: Roster, dp_rank: int, engine_pid: int) -> None:
    def kill_frozen_engine(lost: str) -> None:
        # Otherwise an API server that has no other engine would go on passing /health.
        if lost == _name(dp_rank) and os.getppid() == engine_pid:
            logger.error("Data-parallel %s is frozen, so its worker kills it.", lost)
            os.kill(engine_pid, signal.SIGKILL)

    Heartbeat(roster, _name(dp_rank, worker.rank), kill_frozen_engine)
