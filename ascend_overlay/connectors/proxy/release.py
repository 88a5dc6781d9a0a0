"""Frees the blocks that a prefiller holds for requests that have ended."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from ascend_overlay.connectors.errors import CANCELLED, TransferError
from ascend_overlay.connectors.proxy.backends import logger
from ascend_overlay.connectors.proxy.clock import Clock
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import ClaimRelease, ClaimReplies, LeaseUpdate
from ascend_overlay.connectors.transport.rpc import ConnectionPool

RETRY_INTERVAL_SECONDS = 1.0
# By then a prefiller with the default VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT has freed them itself.
RETRY_LIMIT_SECONDS = 480.0
_BATCH_SIZE = 1024
_SHUTDOWN_SECONDS = 1.0


class BlockReleaser:
    """Sends releases to the side channel of each engine of one prefiller, until they arrive.

    The proxy learns of an engine only from its answers, and an answer may be lost. So a release
    goes to every known engine, and the latest ones also go to each new engine. An engine ignores
    the release of a ticket that is not its own, or that a decoder has claimed.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._connections = ConnectionPool()
        self._latest: deque[str] = deque(maxlen=_BATCH_SIZE)
        self._unsent: dict[Address, list[str]] = {}  # has a key for each known engine
        self._senders: dict[Address, asyncio.Task[None]] = {}
        # A thread for each engine, so that a frozen one delays no other.
        self._threads: dict[Address, ThreadPoolExecutor] = {}

    def add_engine(self, engine: Address) -> None:
        if engine not in self._unsent:
            self._unsent[engine] = list(self._latest)
            self._threads[engine] = ThreadPoolExecutor(1, "kv-release")
            self._start_sender(engine)

    def release(self, lease_id: str) -> None:
        self._latest.append(lease_id)
        for engine, lease_ids in self._unsent.items():
            lease_ids.append(lease_id)
            self._start_sender(engine)

    async def close(self) -> None:
        """Give the last releases a moment to arrive, and stop."""
        if self._senders:
            await asyncio.wait(self._senders.values(), timeout=_SHUTDOWN_SECONDS)
        for sender in self._senders.values():
            sender.cancel()
        self._connections.close()
        for thread in self._threads.values():
            thread.shutdown(wait=False)

    def _start_sender(self, engine: Address) -> None:
        if engine not in self._senders:
            self._senders[engine] = asyncio.create_task(self._send_all(engine))

    async def _send_all(self, engine: Address) -> None:
        lease_ids = self._unsent[engine]
        loop = asyncio.get_running_loop()
        last_contact = self._clock.now()
        while batch := lease_ids[:_BATCH_SIZE]:
            try:
                await loop.run_in_executor(self._threads[engine], self._send, engine, batch)
                del lease_ids[: len(batch)]
                last_contact = self._clock.now()
            except TransferError as error:
                if self._clock.now() - last_contact >= RETRY_LIMIT_SECONDS:
                    logger.warning("Giving up on releasing blocks at %s, as %s.", engine, error)
                    del self._unsent[engine]
                    self._threads.pop(engine).shutdown(wait=False)
                    break
                await self._clock.sleep(RETRY_INTERVAL_SECONDS)
        del self._senders[engine]

    def _send(self, engine: Address, lease_ids: list[str]) -> None:
        releases = [ClaimRelease(lease_id, "proxy", CANCELLED) for lease_id in lease_ids]
        with self._connections.connection(engine) as connection:
            connection.ask(LeaseUpdate([], releases), ClaimReplies)
