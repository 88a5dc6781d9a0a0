"""Loads Mooncake, and sets what it reads from the environment."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from ascend_overlay.connectors.transport.peers import own_host
from ascend_overlay.errors import OverlayError

NPU_WHEEL = "mooncake-transfer-engine-npu"
ADAPTERS = Path("/sys/class/infiniband")  # where Linux lists those for RDMA

# Mooncake would wait 30 s or more for a frozen peer, and break a peer for good on a long queue.
_DEFAULTS = {
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "8",
    "MC_TCP_STATUS_TIMEOUT_SEC": "8",
    "MC_TRANSFER_TIMEOUT": "10",
    "MC_RPC_TIMEOUT_MS": "3000",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
}


def load(module: str) -> Any:
    """Import `mooncake.<module>`, with our defaults in the environment."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    # Mooncake speaks one IP version in a process, and takes any value of this for a yes.
    if ":" in own_host():
        os.environ["MC_USE_IPV6"] = "1"
    else:
        os.environ.pop("MC_USE_IPV6", None)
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


def check_protocol(protocol: str, adapters: str, where: str) -> Iterator[str]:
    """Warns or refuses where rdma would not be RDMA, as Mooncake chooses the transport itself."""
    if protocol != "rdma":
        return
    present = {path.name for path in ADAPTERS.glob("*")}
    named = {name.strip() for name in adapters.split(",")} - {"", "auto-discovery"}
    if "MC_FORCE_TCP" in os.environ:
        yield f"{where}: protocol rdma is ignored, as MC_FORCE_TCP is set. Unset it."
    elif has_ascend_transport():
        raise OverlayError(
            f"{where}: with {NPU_WHEEL}, protocol rdma would start Mooncake's Ascend transport. "
            "Use protocol tcp. For RDMA, uninstall that wheel and install ascend-overlay[mooncake]."
        )
    elif not (named & present if named else present):
        yield (
            f"{where}: protocol rdma cannot be used, as this host has no RDMA adapter"
            f"{f' named {adapters}' if named else ''}. Mooncake takes TCP, or does not start."
        )


@contextmanager
def forced_protocol(protocol: str) -> Iterator[None]:
    """Force TCP, if asked for, while an engine starts. Mooncake would choose by its hardware."""
    forced = protocol == "tcp" and "MC_FORCE_TCP" not in os.environ
    if forced:
        os.environ["MC_FORCE_TCP"] = "1"
    try:
        yield
    finally:
        if forced:
            del os.environ["MC_FORCE_TCP"]
