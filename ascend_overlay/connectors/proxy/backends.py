"""The servers behind the proxy: which are healthy, and which has least to do."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp

from ascend_overlay.connectors.proxy.clock import Clock
from ascend_overlay.connectors.transport.addresses import Address

logger = logging.getLogger("ascend_overlay.proxy")

CHECK_EVERY_SECONDS = 1.0
SILENCE_SECONDS = 10.0


class Unavailable(Exception):
    """A server failed, and not for anything that the client sent."""


@dataclass(eq=False)
class Backend:
    url: str
    is_healthy: bool = True
    last_used: int = 0
    calls: set[asyncio.Timeout] = field(default_factory=set)
    engines: set[Address] = field(default_factory=set)  # a prefiller's side channels

    @asynccontextmanager
    async def called(self) -> AsyncIterator[None]:
        """A call may take any time, for as long as the server answers its health checks."""
        try:
            async with asyncio.timeout(None) as call:
                self.calls.add(call)
                try:
                    yield
                finally:
                    self.calls.discard(call)
        except TimeoutError:
            raise Unavailable(f"{self.url} has not answered for {SILENCE_SECONDS:g} s") from None
        except aiohttp.ClientError as error:
            raise Unavailable(f"{self.url} failed: {error or type(error).__name__}") from None

    async def watch(self, session: aiohttp.ClientSession, clock: Clock) -> None:
        while True:
            await self.check(session, clock)
            await clock.sleep(CHECK_EVERY_SECONDS)

    async def check(self, session: aiohttp.ClientSession, clock: Clock) -> None:
        was_healthy = self.is_healthy
        try:
            async with clock.timeout(SILENCE_SECONDS), session.get(f"{self.url}/health") as reply:
                self.is_healthy = reply.status == 200
        except TimeoutError:
            self.is_healthy = False
            while self.calls:  # it is frozen or cut off, so they would wait for ever
                self.calls.pop().reschedule(0)
        except aiohttp.ClientError:  # calls go on: it may be finishing them before it stops
            self.is_healthy = False
        if was_healthy != self.is_healthy:
            logger.warning("%s is %s.", self.url, "healthy" if self.is_healthy else "unhealthy")


class Fleet:
    def __init__(self, role: str, urls: Sequence[str]) -> None:
        self.role = role
        self.backends = [Backend(url) for url in dict.fromkeys(urls)]
        self._clock = itertools.count(1)

    def choose(self, tried: Collection[Backend] = ()) -> Backend | None:
        """Among equals, the one that has rested longest."""
        usable = (each for each in self.backends if each.is_healthy and each not in tried)
        chosen = min(usable, key=lambda each: (len(each.calls), each.last_used), default=None)
        if chosen:
            chosen.last_used = next(self._clock)
        return chosen

    def none_left(self, failures: Collection[str]) -> Unavailable:
        urls = ", ".join(backend.url for backend in self.backends)
        return Unavailable(
            f"No {self.role} can serve: {'; '.join(failures) or f'{urls} unhealthy'}."
        )
