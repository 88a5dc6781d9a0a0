"""A clock for threads that moves only when a test sets it."""

import threading

from ascend_overlay.connectors.clock import Clock


class ManualClock(Clock):
    def __init__(self):
        self.seconds = 0.0
        self.waiting = {}  # the deadline of each thread that is in `wait`

    def now(self):
        return self.seconds

    def wait(self, event, seconds):
        thread = threading.current_thread()
        self.waiting[thread] = deadline = self.seconds + seconds
        while self.seconds < deadline and not event.wait(0.001):
            pass
        del self.waiting[thread]
        return event.is_set()

    def has_sleeper(self):
        """Return whether a thread is waiting for a time that has not come yet."""
        return any(deadline > self.seconds for deadline in self.waiting.copy().values())
