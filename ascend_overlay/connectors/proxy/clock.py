"""The proxy's source of time."""

import asyncio
import time
from contextlib import AbstractAsyncContextManager


class Clock:
    """Measures real time. Tests pass a subclass that they advance by hand."""

    def now(self) -> float:
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def timeout(self, seconds: float) -> AbstractAsyncContextManager[object]:
        """Return a context that raises TimeoutError if its body takes longer than `seconds`."""
        return asyncio.timeout(seconds)
