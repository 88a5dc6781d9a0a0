"""A prefiller, a decoder and their proxy, which must be sound again after each test."""

from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace

import pytest

from tests.connectors import gates
from tests.connectors.asking import (
    cold,
    fresh,
    tokens,
)
from tests.support.deployment import PULL
from tests.support.server import wait_until

full = pytest.mark.full
UNCLAIMED_SECONDS = 20
FOR_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


@pytest.fixture(scope="session")
def pair_of(deploy, checkpoint):
    """Yield a function from a connector's name to its pair, which all test files share."""
    options = {
        "extra": {"staging_size": "1MB", "allowed_peers": "127.0.0.1, localhost"},
        "env": {"VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": str(UNCLAIMED_SECONDS)},
        "prepare": gates.install,
    }

    @cache
    def start(name):
        deployment = stack.enter_context(deploy())
        flags = "--num-gpu-blocks-override=70", "--async-scheduling"  # as on a card
        prefiller, decoder, proxy = deployment.pair(
            name, "cpu", checkpoint("qwen3"), *flags, **options
        )
        return SimpleNamespace(
            name=name,
            deployment=deployment,
            prefiller=prefiller,
            decoder=decoder,
            proxy=proxy,
            mover=decoder if name == PULL else prefiller,
        )

    with ExitStack() as stack:
        yield start


@pytest.fixture
def pair(running):
    yield running
    for server in running.prefiller, running.decoder:
        server.settle()
    wait_until(running.proxy.is_healthy, 30)
    (prompt,), before = fresh(100), running.decoder.loaded_tokens()
    assert tokens(running.proxy, prompt) == cold(running.decoder, prompt)
    assert running.decoder.loaded_tokens() - before == 99


pull_only = pytest.mark.parametrize("running", [PULL], indirect=True)


def prefilled(prefiller, prompt):
    reply = prefiller.post(
        "completions", prompt=prompt, max_tokens=1, kv_transfer_params=FOR_PREFILL
    )
    return reply.json()["kv_transfer_params"]
