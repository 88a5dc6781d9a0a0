"""The tickets that an engine has issued, and how long each may live."""

import threading
import time
from dataclasses import dataclass, field

from ascend_overlay.connectors.disagg.recent import Recent
from ascend_overlay.connectors.transport.messages import (
    Granted,
    Hold,
    Refused,
    Release,
    Spent,
    Update,
    Verdicts,
)

LEASE_SECONDS = 15.0  # of a claim that is not renewed


@dataclass
class _Ticket:
    prompt: str
    start: int
    deadline: float  # for the first claim
    overdue: str
    claims: dict[str, float] = field(default_factory=dict)
    may_be_retried: bool = False  # the proxy can still try another prefiller
    error: str | None = None  # of the last one


class Tickets:
    """Several requests may claim one ticket, as the samples of one prompt do."""

    def __init__(self, unclaimed_seconds: float, is_pushed: bool) -> None:
        self._unclaimed_seconds, self._is_pushed = unclaimed_seconds, is_pushed
        self._lock = threading.Condition()
        self._open: dict[str, _Ticket] = {}
        self._ended: dict[str, str | None] = {}
        self._past: Recent[str, str | None] = Recent(16384)

    def is_open(self, name: str) -> bool:
        with self._lock:
            return name in self._open

    def issue(self, name: str, prompt: str, start: int) -> bool:
        """False if a proxy has already given that name up."""
        seconds = self._unclaimed_seconds
        overdue = (
            f"nobody claimed the blocks in {seconds:g} s (VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT)"
        )
        with self._lock:
            if name not in self._past:
                self._open[name] = _Ticket(
                    prompt,
                    start,
                    time.monotonic() + seconds,
                    overdue,
                    may_be_retried=self._is_pushed,
                )
            return name in self._open

    def expect_claim(self, name: str) -> None:
        """The prefiller has answered the proxy, so a claim that has not come never will."""
        with self._lock:
            if ticket := self._open.get(name):
                ticket.may_be_retried = False
                if ticket.error and not ticket.claims:
                    self._end(name, ticket.error)
                ticket.deadline = min(ticket.deadline, time.monotonic() + LEASE_SECONDS)
                ticket.overdue = "the prefiller answered, and sent nothing. Check its kv_connector"

    def end(self, name: str, error: str | None) -> None:
        with self._lock:
            self._end(name, error)

    def wait_for_an_end(self, seconds: float) -> None:
        with self._lock:
            if self._open:
                self._lock.wait_for(lambda: self._ended, seconds)

    def take_ended(self) -> dict[str, str | None]:
        now = time.monotonic()
        with self._lock:
            for name, ticket in list(self._open.items()):
                if ticket.claims and max(ticket.claims.values()) < now:
                    self._end(name, f"the peer has been silent for {LEASE_SECONDS:g} s")
                elif not ticket.claims and ticket.deadline < now:
                    self._end(name, ticket.overdue)
            ended, self._ended = self._ended, {}
        return ended

    def update(self, update: Update) -> Verdicts:
        with self._lock:
            verdicts = Verdicts([self._hold(hold) for hold in update.holds])
            for release in update.releases:
                self._release(release)
        return verdicts

    def _hold(self, hold: Hold) -> Granted | Spent | Refused:
        ticket = self._open.get(hold.ticket)
        if ticket is None:
            error = self._past.get(hold.ticket, "it knows no such remote_request_id")
            return Refused(error) if error else Spent()
        if ticket.prompt != hold.prompt:
            return Refused("that remote_request_id is for another prompt")
        ticket.claims[hold.claim] = time.monotonic() + LEASE_SECONDS
        ticket.error = None
        return Granted(ticket.start)

    def _release(self, release: Release) -> None:
        name, claim, error = release
        ticket = self._open.get(name)
        if ticket is None:  # late, repeated, or a proxy's that came before the prefill ended
            self._past.setdefault(name, None)
            return
        held = ticket.claims.pop(claim, None) is not None
        if held and error is None and self._is_pushed:
            self._end(name, None)
        elif not ticket.claims:
            ticket.error = (error or "nothing was pushed") if self._is_pushed else None
            if not ticket.may_be_retried:
                self._end(name, ticket.error)

    def _end(self, name: str, error: str | None) -> None:
        if self._open.pop(name, None):
            self._ended[name] = self._past[name] = error
            self._lock.notify_all()
