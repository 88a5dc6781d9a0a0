"""Processes that have imported vLLM with the overlay on. Each is a fork, which saves the import."""

import atexit
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

from ascend_overlay.simulator import settings
from ascend_overlay.simulator.card import CARD
from tests.support import offline
from tests.support.processes import child, overlay_on

# Any other variable may be read while vLLM is imported, so it takes an interpreter of its own.
_SET_AFTER_FORKING = {settings.MEMORY_GIB, settings.MISSING_OPS, settings.WRONG_OPS}
_forks, _numbers = {}, itertools.count()  # in the interpreter that forks


class Fork:
    """Calling it with a function and its arguments runs that function in the fork."""

    def __init__(self, parent, variables):
        self._parent, self._number = parent, parent(_start_fork, variables)

    def __call__(self, function, *args, **kwargs):
        return self._parent(_call_in_fork, self._number, function, args, kwargs)

    def close(self):
        self._parent(_close_fork, self._number)


class Driver:
    """The processes of one environment. Calls go to one that opens no card, so can fork engines."""

    def __init__(self, parent, variables, stack):
        self._arguments, self._stack = (parent, variables), stack
        self._own, self._idle = cache(self._fork), []

    def __call__(self, function, *args, **kwargs):
        return self._own()(function, *args, **kwargs)

    @contextmanager
    def borrow(self):
        """Yield a process that may open the card. It is used again, unless the block raises."""
        fork = self._idle.pop() if self._idle else self._fork()
        try:
            yield fork
        except BaseException:
            fork.close()
            raise
        self._idle.append(fork)

    def _fork(self):
        fork = Fork(*self._arguments)
        self._stack.callback(fork.close)
        return fork


@contextmanager
def drivers():
    """Yield a function from a device and any variables to their Driver."""
    with ExitStack() as stack:

        @cache
        def interpreter(device, **variables):
            variables |= {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}  # for `in_worker`
            call = stack.enter_context(child(overlay_on(device, **variables)))
            call(_prepare_to_fork)
            return call

        @cache
        def driver(device, **variables):
            late = {name: variables.pop(name) for name in _SET_AFTER_FORKING & set(variables)}
            return Driver(interpreter(device, **variables), late, stack)

        yield driver


def _prepare_to_fork():
    from vllm import LLM  # noqa: F401

    offline.import_what_workers_need()
    atexit.register(os._exit, 0)  # unloading torch and vLLM takes seconds


def _start_fork(variables):
    number = next(_numbers)
    _forks[number] = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    _forks[number].submit(_set_variables, variables).result()
    return number


def _set_variables(variables):
    os.environ.update(variables)
    CARD.settings = settings.read_settings(os.environ)


def _call_in_fork(number, function, args, kwargs):
    return _forks[number].submit(function, *args, **kwargs).result()


def _close_fork(number):
    if number in _forks:
        _forks.pop(number).shutdown()
