"""The heartbeat's verdicts, with threads for processes and a real store."""

import queue
import socket
import time
from contextlib import ExitStack

import pytest
from torch.distributed import TCPStore

from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.distributed import heartbeat
from ascend_overlay.runner.distributed.heartbeat import Heartbeat, Roster
from ascend_overlay.settings import PEER_TIMEOUT, read_settings

NAMES = "leader", "second", "third", "still starting"
TIMEOUT = 1


@pytest.fixture
def group(monkeypatch):
    """Yield the heartbeats of all but the last name, and a queue of who has reported whom."""
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.1)
    listener, reports = socket.create_server(("127.0.0.1", 0)), queue.Queue()
    address = listener.getsockname()
    store = TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    roster = Roster(store.host, store.port, NAMES, TIMEOUT)
    with ExitStack() as stack:
        beats = {}
        for name in NAMES[:-1]:
            beats[name] = Heartbeat(roster, name, lambda lost, own=name: reports.put((own, lost)))
            stack.callback(beats[name].stop)
        yield beats, reports


@pytest.mark.parametrize("lost", ["leader", "third"])
def test_all_others_name_the_one_that_fell_silent(group, lost):
    beats, reports = group
    time.sleep(2 * TIMEOUT)
    assert reports.empty()
    beats.pop(lost).stop()
    assert {reports.get(timeout=30) for _ in beats} == {(name, lost) for name in beats}


@pytest.mark.parametrize("value", ["soon", "0", "2", "-5", "nan", "inf", "60s"])
def test_a_bad_timeout_is_refused(value):
    with pytest.raises(OverlayError, match=f"{PEER_TIMEOUT}='{value}' is not"):
        read_settings({PEER_TIMEOUT: value})
