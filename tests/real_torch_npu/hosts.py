"""Long-lived interpreters that have the real torch-npu. Engines and cards are forked from them."""

import atexit
import multiprocessing
import os
import pickle
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

from tests.support import offline
from tests.support.processes import child

# The first two are one prefill. The third outgrows the step, and so goes on as a chunked one.
PROMPTS = [list(range(length, 2 * length)) for length in (3, 20, 200)]
NEW_TOKENS = 3
LIMITS = {"max_model_len": 256, "max_num_batched_tokens": 160, "kv_cache_memory_bytes": 2**22}

_FALLBACK = re.compile(r".*fall ?back to (?:run on the )?CPU.*")


class Host:
    def __init__(self, call, log):
        self.call = call
        self._log = log

    def engine(self, model, worker=None, **options):
        if worker:
            options["worker_cls"] = f"tests.real_torch_npu.workers.{worker}"
        return offline.engine(self.call, model, **LIMITS | options)

    def generate(self):
        return self.call(offline.generate, PROMPTS, NEW_TOKENS)

    def ask_worker(self, method):
        return pickle.loads(self.call(offline.in_worker, _call_method, method))

    def on_card(self, function, *args):
        """In a fork that has opened the card: this interpreter must be able to fork again."""
        return self.call(_in_fork, function, args)

    def take_log(self):
        text = self._log.read_text(errors="replace")
        self._log.write_text("")
        print(text)  # for pytest to show with a failure
        return text

    def take_fallbacks(self):
        """torch_npu warns once a process of each operator that it runs on the CPU."""
        return _FALLBACK.findall(self.take_log())


@contextmanager
def host(env, log):
    env = env | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}  # for `in_worker`
    with ExitStack() as stack:
        # A spawned child takes our sys.path, whatever its PYTHONPATH says.
        with mock.patch.object(sys, "path", [*env["PYTHONPATH"].split(os.pathsep), *sys.path]):
            call = stack.enter_context(child(env))
        call(_log_to, log)
        yield Host(call, log)
        call(_exit_without_unloading)


def _log_to(file):
    log = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    for stream in (1, 2):
        os.dup2(log, stream)


def _exit_without_unloading():
    """Unloading torch and vLLM takes seconds. Engines have their exit codes checked."""
    atexit.register(os._exit, 0)


def _call_method(worker, method):
    # vLLM's own encoding turns tuples into lists, and waits for ever on a set of them.
    return pickle.dumps(getattr(worker, method)())


def _in_fork(function, args):
    from ascend_overlay.devices.selection import current_device
    from ascend_overlay.runner.fork_safety import stop_openmp_before_forks

    current_device()
    stop_openmp_before_forks()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(_open_card).result()
        return pool.submit(function, *args).result()


def _open_card():
    from ascend_overlay.devices.selection import current_device

    current_device().open(0)
