"""The proxy's source of time."""

import asyncio
from contextlib import AbstractAsyncContextManager

from ascend_overlay.connectors.clock import Clock


class AsyncClock(Clock):
    """Adds sleeps and timeouts for coroutines."""

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def timeout(self, seconds: float) -> AbstractAsyncContextManager[object]:
        """Return a context that raises TimeoutError if its body takes longer than `seconds`."""
        return asyncio.timeout(seconds)
