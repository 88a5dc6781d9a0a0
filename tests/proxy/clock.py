"""A clock that moves only when a test advances it."""

import asyncio
from contextlib import asynccontextmanager, suppress

from ascend_overlay.connectors.proxy.clock import AsyncClock
from tests.support.clock import ManualClock


class ManualAsyncClock(ManualClock, AsyncClock):
    def __init__(self):
        super().__init__()
        # Each maps the timers that are still running to their deadlines.
        self.sleeps = {}
        self.timeouts = {}

    async def sleep(self, seconds):
        with suppress(TimeoutError):
            async with self._timer(self.sleeps, seconds):
                await asyncio.Event().wait()

    def timeout(self, seconds):
        return self._timer(self.timeouts, seconds)

    async def advance(self, seconds):
        """Move on, and let the tasks whose time has come take their next step."""
        self.seconds += seconds
        for timers in self.sleeps, self.timeouts:
            due = [timer for timer, deadline in timers.items() if deadline <= self.seconds]
            for timer in due:
                timer.reschedule(0)
            while timers.keys() & due:
                await asyncio.sleep(0)

    @asynccontextmanager
    async def _timer(self, timers, seconds):
        async with asyncio.timeout(None) as timer:
            timers[timer] = self.seconds + seconds
            try:
                yield
            finally:
                del timers[timer]
