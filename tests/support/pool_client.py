"""A process that owns a segment of the pool, and can meddle with the objects in it."""

import itertools
import os
import signal
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import requests

from tests.support.processes import child

CLIENT_SECONDS = 4  # for the master's --client_ttl
_store = None
_stop_leasing = threading.Event()


class PoolClient(ExitStack):
    def __init__(self, master, segment_bytes=2**28):
        super().__init__()
        self._master, self._segment_bytes = master, segment_bytes
        self._start()

    def _start(self):
        self._call = self.enter_context(child({"MC_FORCE_TCP": "1", "MC_RPC_TIMEOUT_MS": "3000"}))
        self._pid = self._call(_join, self._master.env["MOONCAKE_MASTER"], self._segment_bytes)
        self.callback(self.signal, signal.SIGKILL)

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.kill(self._pid, number)

    def restart(self):
        self.close()
        time.sleep(CLIENT_SECONDS + 1)  # until the master has dropped the old segment
        self._start()

    def keys(self):
        url = f"http://127.0.0.1:{self._master.port + 1}/get_all_keys"
        return requests.get(url, timeout=30).text.split()

    def evict_all(self, force=True):
        assert self._call(_evict_all, force) >= 0

    def blank_all(self):
        """Each object is replaced by one that was published with nothing written."""
        self._call(_blank, self.keys())

    @contextmanager
    def filled(self):
        self._call(_fill)
        try:
            yield
        finally:
            self._call(_let_go)


def _join(master, segment_bytes):
    global _store
    from mooncake.store import MooncakeDistributedStore

    _store = MooncakeDistributedStore()
    assert _store.setup("127.0.0.1", "P2PHANDSHAKE", segment_bytes, 2**22, "tcp", "", master) == 0
    return os.getpid()


def _evict_all(force):
    return _store.remove_all(force)


def _blank(keys):
    sizes = [_store.get_size(key) for key in keys]
    # Other objects take their places first, or a new one might find its old bytes there.
    _store.remove_all(True)
    for key, size in zip(keys, sizes, strict=True):
        assert _store.put(f"filler-{key}", bytes(size)) == 0
    _store.remove_all(True)
    assert set(_store.batch_put_session_start(keys, sizes)) == {0}
    assert set(_store.batch_put_session_end(keys)) == {0}


def _fill():
    """With objects that stay leased, so that none can be evicted."""
    keys = []

    def lease():
        while not _stop_leasing.wait(0.1):
            _store.batch_is_exist(list(keys))

    _store.remove_all(True)
    _stop_leasing.clear()
    threading.Thread(target=lease, daemon=True).start()
    for size in 2**21, 2**15:
        for number in itertools.count():
            if _store.put(key := f"filler-{size}-{number}", bytes(size)):
                break
            keys.append(key)
            _store.is_exist(key)


def _let_go():
    _stop_leasing.set()
