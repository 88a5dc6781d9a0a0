"""Fresh interpreters. The hook acts at start-up, so it cannot be tested in pytest's own."""

import gc
import multiprocessing
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
# For a server whose test is not about starting. It saves importing vLLM a second time.
FORKING = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}


def collect_seldom():
    """It saves a sixth of importing vLLM."""
    gc.set_threshold(100_000, 50, 50)


def overlay_on(device="cpu", **others):
    return {"ASCEND_OVERLAY": "1", "ASCEND_OVERLAY_DEVICE": device, **others}


def run(*command, env=None, cwd=None):
    return subprocess.run(
        [str(word) for word in command],
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )


def succeed(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def python(code, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), **options)


def last_line(code, **options):
    """What `code` printed last. vLLM logs to standard output too."""
    return succeed(sys.executable, "-c", textwrap.dedent(code), **options).splitlines()[-1]


def command(*arguments, **options):
    return run(BIN / "ascend-overlay", *arguments, **options)


def refusal(result):
    """The one message with which a process stopped."""
    assert result.returncode == 1, result.stdout + result.stderr
    assert "Traceback" not in result.stdout + result.stderr
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("ascend-overlay:")]
    return message


@contextmanager
def child(env):
    """Yields `call(function, *args)`, which runs in one long-lived interpreter with `env`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), collect_seldom) as pool:
        with mock.patch.dict(os.environ, env):
            pool.submit(os.getpid).result()
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result(900)
