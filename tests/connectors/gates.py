"""Holds a server's real Mooncake calls back, or spoils them, as files in its folder say."""

import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.server import wait_until

_PLAN, _REACHED = "gate", "gate-reached"


def install():
    """In the server, whose working directory is its folder."""
    from ascend_overlay.connectors.pool.store import Store
    from ascend_overlay.connectors.transport.channel import TransferChannel
    from ascend_overlay.kv_cache.copier import BlockCopier

    def spoil_address(peer, theirs, *others):
        return peer, 8, *others

    for owner, verbs, spoil in (
        (TransferChannel, ("read", "write"), spoil_address),
        (Store, ("get", "put", "read", "write", "begin_reading"), None),
        (BlockCopier, ("gather", "scatter"), None),
    ):
        for verb in verbs:
            setattr(owner, verb, _gated(f"{owner.__name__}.{verb}", getattr(owner, verb), spoil))


def _gated(name, call, spoil):
    passed = {}

    def gated(self, *args):
        if (plan := _read()) and name in plan[2:]:
            passed[plan[0]] = passed.get(plan[0], 0) + 1
            action, after = plan[1].split(":")
            if passed[plan[0]] > int(after):
                Path(_REACHED).touch()
                if action == "spoil":
                    return call(self, *spoil(*args))
                while _read() == plan:
                    time.sleep(0.02)
        return call(self, *args)

    return gated


def _read():
    try:
        return Path(_PLAN).read_text().split()
    except FileNotFoundError:
        return None


@contextmanager
def gate(server, action, *calls, after=0):
    """Yields a function that waits until a call has met it."""
    plan, reached = server.folder / _PLAN, server.folder / _REACHED
    reached.unlink(missing_ok=True)
    plan.with_suffix(".new").write_text(f"{time.time()} {action}:{after} {' '.join(calls)}")
    plan.with_suffix(".new").rename(plan)
    try:
        yield lambda: wait_until(reached.exists, 60)
    finally:
        plan.unlink()
