"""Servers whose VLLM_HOST_IP is an IPv6 address."""

import pytest
import torch

from ascend_overlay.connectors.pool.settings import StoreSettings
from ascend_overlay.connectors.pool.store import Store
from ascend_overlay.connectors.transport.channel import TransferChannel
from tests.connectors.asking import cold, fresh, tokens
from tests.support.deployment import POOL, PULL, PUSH, connector
from tests.support.processes import child

IPV6 = {"VLLM_HOST_IP": "::1"}


def _read_through_mooncake(master):
    """Gives what one engine read from another, and one client of the pool from another."""
    ours, theirs = (TransferChannel("::1", "tcp", "", 4096) for _ in range(2))
    with ours.client_staging.slot() as target, theirs.server_staging.slot() as source:
        source.buffer[:2] = 7
        ours.read(ours.name_of(theirs.address, theirs.address), source.address, target, 2)
    owner, client = (Store(StoreSettings(master), size) for size in (2**26, 0))
    data = torch.tensor([8, 8, 0, 0], dtype=torch.uint8)
    client.register(data.data_ptr(), 4)
    client.put(["key"], [data.data_ptr()], 2)
    client.get(["key"], [data.data_ptr() + 2], 2)
    client.close()
    owner.close()
    return target.buffer[:2].tolist(), data[2:].tolist()


def test_mooncake_moves_bytes(deployment):
    """In a process of its own, as Mooncake chooses its IP version once."""
    master = deployment.master("--rpc_address=::")
    with child(IPV6) as call:
        assert call(_read_through_mooncake, f"[::1]:{master.port}") == ([7, 7], [8, 8])


@pytest.mark.full
@pytest.mark.parametrize("name", [PULL, PUSH])
def test_a_pair_with_the_pool(deployment, checkpoint, name):
    env, model = deployment.master().env | IPV6, checkpoint("qwen3")
    both = [connector(name, "producer"), connector(POOL, "producer")]
    transfers = (
        connector("MultiConnector", "producer", connectors=both),
        connector(name, "consumer"),
    )
    flag = "--no-enable-prefix-caching"
    started = [deployment.serve("cpu", model, each, flag, env=env) for each in transfers]
    prefiller, decoder = (server.ready() for server in started)
    proxy, (prompt,) = deployment.proxy(name, [prefiller], [decoder]), fresh(100)
    for _ in range(2):
        assert tokens(proxy, prompt) == cold(decoder, prompt)
        prefiller.settle()
    assert (prefiller.loaded_tokens(), decoder.loaded_tokens()) == (96, 2 * 99)
