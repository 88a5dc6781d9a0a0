"""Frees the blocks that a prefiller holds for requests that have ended."""

import asyncio
from collections import deque

from ascend_overlay.connectors.clock import Clock
from ascend_overlay.connectors.errors import CANCELLED
from ascend_overlay.connectors.proxy.backends import logger
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import ClaimRelease
from ascend_overlay.connectors.transport.releases import ReleaseSender

# By then a prefiller with the default VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT has freed them itself.
RETRY_LIMIT_SECONDS = 480.0
_REMEMBERED_RELEASES = 1024
_SHUTDOWN_SECONDS = 1.0


class BlockReleaser:
    """Sends releases to the side channel of each engine of one prefiller, until they arrive.

    The proxy learns of an engine only from its answers, and an answer may be lost. So a release
    goes to every known engine, and the latest ones also go to each new engine. An engine ignores
    the release of a lease that is not its own, or that a decoder has claimed.
    """

    def __init__(self, clock: Clock) -> None:
        self._sender = ReleaseSender(clock, RETRY_LIMIT_SECONDS, self._forget_engine)
        self._latest: deque[ClaimRelease] = deque(maxlen=_REMEMBERED_RELEASES)
        self._engines: set[Address] = set()

    def add_engine(self, engine: Address) -> None:
        if engine not in self._engines:
            self._engines.add(engine)
            self._sender.send(engine, self._latest)

    def release(self, lease_id: str) -> None:
        release = ClaimRelease(lease_id, "proxy", CANCELLED.reason)
        self._latest.append(release)
        for engine in self._engines.copy():  # the sender's threads may remove one
            self._sender.send(engine, [release])

    async def close(self) -> None:
        """Give the last releases a moment to arrive, and stop."""
        await asyncio.to_thread(self._sender.flush, _SHUTDOWN_SECONDS)
        await asyncio.to_thread(self._sender.close)

    def _forget_engine(self, engine: Address, error: Exception) -> None:
        self._engines.discard(engine)
        logger.warning("Giving up on releasing blocks at %s, as %s.", engine, error)
