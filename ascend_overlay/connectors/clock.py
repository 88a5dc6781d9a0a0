"""The source of time for the connectors' deadlines."""

import threading
import time


class Clock:
    """Measures real time. Tests pass a subclass that they advance by hand."""

    def now(self) -> float:
        return time.monotonic()

    def wait(self, event: threading.Event, seconds: float) -> bool:
        """Block until `event` is set or `seconds` have passed, and return whether it is set."""
        return event.wait(seconds)


REAL_CLOCK = Clock()
