"""Loads Mooncake, and sets what it reads from the environment."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from typing import Any

from ascend_overlay.errors import OverlayError

NPU_WHEEL = "mooncake-transfer-engine-npu"

# Mooncake would wait 30 s or more for a frozen peer, and break a peer for good on a long queue.
_DEFAULTS = {
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "8",
    "MC_TCP_STATUS_TIMEOUT_SEC": "8",
    "MC_TRANSFER_TIMEOUT": "10",
    "MC_RPC_TIMEOUT_MS": "3000",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
}


def load(module: str) -> Any:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    try:
        return import_module(f"mooncake.{module}")
    except ImportError as error:
        raise OverlayError(
            f"KV connectors need Mooncake, which does not load: {error}. Install "
            "ascend-overlay[mooncake], or [mooncake-npu] on an Ascend host, and run "
            "`ascend-overlay doctor`."
        ) from None


def has_ascend_transport() -> bool:
    return any(metadata.distributions(name=NPU_WHEEL))


@contextmanager
def speaking(protocol: str) -> Iterator[None]:
    """Around starting an engine, which goes by its build and the hardware unless it is forced."""
    forced = protocol == "tcp" and "MC_FORCE_TCP" not in os.environ
    if forced:
        os.environ["MC_FORCE_TCP"] = "1"
    try:
        yield
    finally:
        if forced:
            del os.environ["MC_FORCE_TCP"]
