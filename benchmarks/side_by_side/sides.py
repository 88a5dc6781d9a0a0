"""Gives each side an interpreter for each chip, which imports vLLM once and forks its engines."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.side_by_side import overlay_shims, peer_shims
from benchmarks.side_by_side.engine import Engine
from tests.real_torch_npu.hosts import host
from tests.support.processes import LOOPBACK_ONLY, overlay_on
from tests.support.real_torch_npu import stand_in_cann

OURS, PEER = "overlay", "vllm-ascend"
_SHIMS = {OURS: overlay_shims, PEER: peer_shims}
_held = SimpleNamespace()  # the fork in a side's interpreter, and the engine in that fork


class Side:
    """Passes calls to a side's current engine."""

    def __init__(self, name: str, chip: str, call: Callable[..., Any]) -> None:
        self.name, self._chip, self._call = name, chip, call

    def start(self, mode: str) -> None:
        """Start an engine in place of the last."""
        self._call(_fork_engine, self.name, self._chip, mode)

    def ask(self, method: str, *args: Any) -> Any:
        """Call a method of `Engine`."""
        return self._call(_in_fork, _ask_engine, method, *args)


def environment(name: str, chip: str) -> dict[str, str]:
    """Return a side's variables. The first call fetches and builds what they name."""
    env = stand_in_cann(chip) | LOOPBACK_ONLY
    env |= {"OMP_NUM_THREADS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    if name == OURS:
        return env | overlay_on("auto")
    path = os.pathsep.join([str(peer_shims.folder()), env["PYTHONPATH"]])
    return env | {"ASCEND_OVERLAY": "0", "PYTHONPATH": path}


@contextmanager
def side(name: str, chip: str, folder: Path) -> Iterator[Side]:
    """Yield a side that logs to `folder`. vllm-ascend's own files go there too."""
    env = environment(name, chip)
    if name == PEER:
        env |= {"HOME": str(folder), "XDG_CACHE_HOME": str(folder)}
    with host(env, folder / f"{name}-{chip}.log") as interpreter:
        try:
            yield Side(name, chip, interpreter.call)
        except Exception:
            interpreter.take_log()
            raise
        finally:
            with suppress(BrokenProcessPool):
                interpreter.call(_end_fork)


def _fork_engine(name: str, chip: str, mode: str) -> None:
    if not hasattr(_held, "fork"):
        _SHIMS[name].load(chip)
    _end_fork()
    _held.fork = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    _in_fork(_start_engine, name, chip, mode)


def _end_fork() -> None:
    if hasattr(_held, "fork"):
        _held.fork.shutdown()


def _in_fork(function: Callable[..., Any], *args: Any) -> Any:
    return _held.fork.submit(function, *args).result()


def _start_engine(name: str, chip: str, mode: str) -> None:
    _held.engine = Engine(_SHIMS[name], chip, mode)
    gc.set_threshold(700, 10, 10)  # Python's own, in place of those that speed up imports


def _ask_engine(method: str, *args: Any) -> Any:
    return getattr(_held.engine, method)(*args)
