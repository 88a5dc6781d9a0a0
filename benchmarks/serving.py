"""What the benchmarks with several real servers share."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tests.support.deployment import Deployment, interpreters
from tests.support.network import require_isolation
from tests.support.processes import LOOPBACK_ONLY
from tests.support.server import Server

PROMPT_TOKENS = 1024
ROUNDS = 3
FLAGS = ("--max-model-len=1152", "--max-num-batched-tokens=1152", "--kv-cache-memory-bytes=512M")


@contextmanager
def deployed() -> Iterator[Deployment]:
    require_isolation()
    # Idle servers must not spin on the cores of the one being timed.
    os.environ.update(LOOPBACK_ONLY, OMP_WAIT_POLICY="PASSIVE")
    with (
        tempfile.TemporaryDirectory() as folder,
        interpreters() as interpreter,
        Deployment(interpreter, folder) as deployment,
    ):
        yield deployment


def first_token_seconds(server: Server, prompt: list[int]) -> float:
    began = time.perf_counter()
    server.complete(prompt, max_tokens=1)
    return time.perf_counter() - began
