"""Gives each side an interpreter for each chip, which imports vLLM once and forks its engines."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.side_by_side import overlay_shims, peer_shims
from benchmarks.side_by_side.engine import MAX_MODEL_LEN, Engine
from tests.real_torch_npu.hosts import host
from tests.support.processes import LOOPBACK_ONLY, overlay_on
from tests.support.real_torch_npu import stand_in_cann

OURS, PEER = "overlay", "vllm-ascend"
_SHIMS = {OURS: overlay_shims, PEER: peer_shims}
_forks: dict[str, ProcessPoolExecutor] = {}  # in a side's interpreter, by their engines' labels
_engines: list[Engine] = []  # the one in such a fork


class RunningEngine(NamedTuple):
    """Passes calls to an engine in another process."""

    label: str
    call: Callable[..., Any]

    def ask(self, method: str, *args: Any) -> Any:
        """Call a method of `Engine`."""
        return self.call(_in_fork, self.label, _ask_engine, method, *args)


class Side(NamedTuple):
    """Starts one plugin's engines."""

    name: str
    chip: str
    call: Callable[..., Any]

    def start(self, mode: str, max_model_len: int = MAX_MODEL_LEN) -> RunningEngine:
        """Start an engine, in place of any other of that length."""
        label = self.name if max_model_len == MAX_MODEL_LEN else f"at {max_model_len:,}"
        self.call(_fork_engine, label, self.name, self.chip, mode, max_model_len)
        return RunningEngine(label, self.call)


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
                interpreter.call(_end_forks)


def _fork_engine(label: str, name: str, chip: str, *options: Any) -> None:
    if not _forks:
        _SHIMS[name].load(chip)
    if label in _forks:
        _forks[label].shutdown()
    _forks[label] = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    _in_fork(label, _start_engine, name, chip, *options)


def _end_forks() -> None:
    for fork in _forks.values():
        fork.shutdown()


def _in_fork(label: str, function: Callable[..., Any], *args: Any) -> Any:
    return _forks[label].submit(function, *args).result()


def _start_engine(name: str, *options: Any) -> None:
    _engines.append(Engine(_SHIMS[name], *options))
    gc.set_threshold(700, 10, 10)  # Python's own, in place of those that speed up imports


def _ask_engine(method: str, *args: Any) -> Any:
    return getattr(_engines[0], method)(*args)
