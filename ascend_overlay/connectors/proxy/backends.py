"""Tracks the health and the load of the servers behind the proxy."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp

from ascend_overlay.connectors.proxy.clock import AsyncClock
from ascend_overlay.connectors.proxy.errors import BackendError, RequestError

logger = logging.getLogger("ascend_overlay.proxy")

HEALTH_INTERVAL_SECONDS = 1.0
HEALTH_TIMEOUT_SECONDS = 10.0


@dataclass(eq=False)
class Backend:
    """One prefiller or decoder."""

    url: str
    is_healthy: bool = True
    last_used: int = 0
    # A timeout with no deadline for each open request, through which it can be aborted.
    open_requests: set[asyncio.Timeout] = field(default_factory=set)

    @asynccontextmanager
    async def track_request(self) -> AsyncIterator[None]:
        """Count the body as an open request, and raise its network errors as BackendError.

        It may take any time, as long as the server answers its health checks.
        """
        try:
            async with asyncio.timeout(None) as request:
                self.open_requests.add(request)
                try:
                    yield
                finally:
                    self.open_requests.discard(request)
        except TimeoutError:
            raise BackendError(
                f"{self.url} has not answered for {HEALTH_TIMEOUT_SECONDS:g} s"
            ) from None
        except aiohttp.ClientError as error:
            reason = str(error) or type(error).__name__
            raise BackendError(f"{self.url} failed: {reason}") from None

    async def monitor_health(self, session: aiohttp.ClientSession, clock: AsyncClock) -> None:
        while True:
            await self.check_health(session, clock)
            await clock.sleep(HEALTH_INTERVAL_SECONDS)

    async def check_health(self, session: aiohttp.ClientSession, clock: AsyncClock) -> None:
        """Update `is_healthy` from /health, and abort the open requests if that times out."""
        was_healthy = self.is_healthy
        try:
            async with (
                clock.timeout(HEALTH_TIMEOUT_SECONDS),
                session.get(f"{self.url}/health") as reply,
            ):
                self.is_healthy = reply.status == 200
        except TimeoutError:
            self.is_healthy = False
            # The server is frozen or cut off, so its requests would wait for ever.
            while self.open_requests:
                self.open_requests.pop().reschedule(0)
        except aiohttp.ClientError:
            # Open requests go on: a server that is shutting down may still finish them.
            self.is_healthy = False
        if was_healthy != self.is_healthy:
            logger.warning("%s is %s.", self.url, "healthy" if self.is_healthy else "unhealthy")


class BackendGroup:
    """All prefillers, or all decoders."""

    def __init__(self, role: str, urls: Sequence[str]) -> None:
        self.role = role
        self.backends = [Backend(url) for url in dict.fromkeys(urls)]
        self._uses = itertools.count(1)

    def select(self, exclude: Collection[Backend] = ()) -> Backend | None:
        """Pick the healthy server with the fewest open requests, then the least recently used."""
        usable = (each for each in self.backends if each.is_healthy and each not in exclude)
        chosen = min(
            usable, key=lambda each: (len(each.open_requests), each.last_used), default=None
        )
        if chosen:
            chosen.last_used = next(self._uses)
        return chosen

    def health(self) -> dict[str, bool]:
        return {backend.url: backend.is_healthy for backend in self.backends}

    def unavailable_error(self, failures: Collection[str]) -> RequestError:
        """Build the error for a request that no server of this group could serve."""
        urls = ", ".join(backend.url for backend in self.backends)
        reason = "; ".join(failures) or f"{urls} unhealthy"
        return RequestError.from_message(503, f"No {self.role} can serve: {reason}.")
