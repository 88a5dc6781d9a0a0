"""Claims on other engines' tickets. A thread for each peer renews them, as steps may be long."""

import secrets
import threading
import time
from dataclasses import dataclass, field

import msgspec

from ascend_overlay.connectors.disagg.params import Offer
from ascend_overlay.connectors.disagg.recent import Recent
from ascend_overlay.connectors.disagg.reshard import check_compatible, plan
from ascend_overlay.connectors.disagg.transfer_client import PeerRoute
from ascend_overlay.connectors.errors import TransferError, describe
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import (
    AlreadyUsed,
    ClaimRelease,
    ClaimReplies,
    ClaimRequest,
    DescribeRequest,
    EngineDescription,
    Granted,
    LeaseUpdate,
    Refused,
)
from ascend_overlay.connectors.transport.peers import AllowedPeers, own_host
from ascend_overlay.connectors.transport.releases import ReleaseSender
from ascend_overlay.connectors.transport.rpc import Connection, ConnectionPool

LEASE_SECONDS = 15.0  # of a claim that is not renewed


@dataclass
class _Lease:
    prompt: str
    start: int
    deadline: float  # for the first claim
    overdue: str
    claims: dict[str, float] = field(default_factory=dict)
    may_be_retried: bool = False  # the proxy can still try another prefiller
    error: str | None = None  # of the last one


class LeaseTable:
    """Several requests may claim one ticket, as the samples of one prompt do."""

    def __init__(self, unclaimed_seconds: float, is_pushed: bool) -> None:
        self._unclaimed_seconds, self._is_pushed = unclaimed_seconds, is_pushed
        self._lock = threading.Condition()
        self._open: dict[str, _Lease] = {}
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
                self._open[name] = _Lease(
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
            if lease_id := self._open.get(name):
                lease_id.may_be_retried = False
                if lease_id.error and not lease_id.claims:
                    self._end(name, lease_id.error)
                lease_id.deadline = min(lease_id.deadline, time.monotonic() + LEASE_SECONDS)
                lease_id.overdue = (
                    "the prefiller answered, and sent nothing. Check its kv_connector"
                )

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
            for name, lease_id in list(self._open.items()):
                if lease_id.claims and max(lease_id.claims.values()) < now:
                    self._end(name, f"the peer has been silent for {LEASE_SECONDS:g} s")
                elif not lease_id.claims and lease_id.deadline < now:
                    self._end(name, lease_id.overdue)
            ended, self._ended = self._ended, {}
        return ended

    def update(self, update: LeaseUpdate) -> ClaimReplies:
        with self._lock:
            replies = ClaimReplies([self._hold(hold) for hold in update.claims])
            for release in update.releases:
                self._release(release)
        return replies

    def _hold(self, hold: ClaimRequest) -> Granted | AlreadyUsed | Refused:
        lease_id = self._open.get(hold.lease_id)
        if lease_id is None:
            error = self._past.get(hold.lease_id, "it knows no such remote_request_id")
            return Refused(error) if error else AlreadyUsed()
        if lease_id.prompt != hold.prompt:
            return Refused("that remote_request_id is for another prompt")
        lease_id.claims[hold.claim] = time.monotonic() + LEASE_SECONDS
        lease_id.error = None
        return Granted(lease_id.start)

    def _release(self, release: ClaimRelease) -> None:
        name, claim, error = release
        lease_id = self._open.get(name)
        if lease_id is None:  # late, repeated, or a proxy's that came before the prefill ended
            self._past.setdefault(name, None)
            return
        held = lease_id.claims.pop(claim, None) is not None
        if held and error is None and self._is_pushed:
            self._end(name, None)
        elif not lease_id.claims:
            lease_id.error = (error or "nothing was pushed") if self._is_pushed else None
            if not lease_id.may_be_retried:
                self._end(name, lease_id.error)

    def _end(self, name: str, error: str | None) -> None:
        if self._open.pop(name, None):
            self._ended[name] = self._past[name] = error
            self._lock.notify_all()


_RENEWAL_SECONDS = 2.0
_Engine = tuple[Address, str]


@dataclass(eq=False)
class Claim:
    engine: _Engine
    hold: ClaimRequest
    answered: threading.Event = field(default_factory=threading.Event)
    start: int | None = None  # once granted
    routes: list[bytes] = field(default_factory=list)
    error: str | None = None


@dataclass
class _Peer:
    claims: set[Claim] = field(default_factory=set)
    releases: list[ClaimRelease] = field(default_factory=list)
    changed: threading.Event = field(default_factory=threading.Event)


class LeaseClient:
    def __init__(self, ours: EngineDescription, peers: AllowedPeers, pushes: bool) -> None:
        self._ours, self._allowed, self._pushes = ours, peers, pushes
        self._connections, self._late_releases = ConnectionPool(), ReleaseSender()
        self._lock = threading.Lock()
        self._peers: dict[_Engine, _Peer] = {}
        self._threads: list[threading.Thread] = []
        self._routes: Recent[_Engine, list[bytes]] = Recent(256)

    @staticmethod
    def prepare(offer: Offer) -> Claim:
        hold = ClaimRequest(str(offer.remote_request_id), secrets.token_hex(8), str(offer.prompt))
        return Claim((offer.address, str(offer.remote_engine_id)), hold)

    def make(self, claim: Claim) -> None:
        with self._lock:
            self._peer(claim.engine).claims.add(claim)

    def release(self, claim: Claim, error: str | None) -> None:
        with self._lock:
            peer = self._peer(claim.engine)
            peer.claims.discard(claim)
            peer.releases.append(ClaimRelease(claim.hold.lease_id, claim.hold.claim, error))

    def close(self) -> None:
        self._connections.close()
        with self._lock:
            for peer in self._peers.values():
                peer.changed.set()
        for thread in self._threads:
            thread.join()
        self._late_releases.close()

    def _peer(self, engine: _Engine) -> _Peer:
        if engine not in self._peers:
            self._peers[engine] = _Peer()
            thread = threading.Thread(None, self._renew_loop, "kv-claims", [engine], daemon=True)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()
        self._peers[engine].changed.set()
        return self._peers[engine]

    def _renew_loop(self, engine: _Engine) -> None:
        while True:
            with self._lock:
                peer = self._peers[engine]
                peer.changed.clear()
                peer.claims -= {claim for claim in peer.claims if claim.error}
                claims, releases, peer.releases = list(peer.claims), peer.releases, []
                if not claims and not releases:
                    del self._peers[engine]
                    return
            try:
                with self._connections.connection(engine[0]) as connection:
                    self._update(connection, engine, claims, releases)
            except Exception as error:
                for claim in claims:
                    claim.error = describe(error)
                if releases:
                    self._late_releases.send(engine[0], releases)
            for claim in claims:
                claim.answered.set()
            if not all(claim.error for claim in claims):
                peer.changed.wait(_RENEWAL_SECONDS)

    def _update(
        self,
        connection: Connection,
        engine: _Engine,
        claims: list[Claim],
        releases: list[ClaimRelease],
    ) -> None:
        routes = self._routes.get(engine)
        if claims and routes is None:
            routes = self._route(connection.ask(DescribeRequest(engine[1]), EngineDescription))
            with self._lock:
                self._routes[engine] = routes
        update = LeaseUpdate([claim.hold for claim in claims], releases)
        for claim, reply in zip(claims, connection.ask(update, ClaimReplies).items, strict=True):
            if isinstance(reply, Granted):
                claim.routes, claim.start = routes or [], reply.start
            elif isinstance(reply, Refused):
                claim.error = connection.quote(reply)

    def _route(self, theirs: EngineDescription) -> list[bytes]:
        check_compatible(self._ours, theirs)
        for endpoint in theirs.endpoints:
            for address in endpoint.address, *endpoint.channels.values():
                self._allowed.check(address.host)
                if (":" in address.host) != (":" in own_host()):
                    raise TransferError(
                        f"this server is at {own_host()} and its peer at {address.host}. Mooncake "
                        "speaks only one of IPv4 and IPv6, so use one in both VLLM_HOST_IPs"
                    )
        return encode_routes(self._ours, theirs, self._pushes)


def encode_routes(ours: EngineDescription, theirs: EngineDescription, pushes: bool) -> list[bytes]:
    routes: list[list[PeerRoute]] = [[] for _ in ours.shards]
    if pushes:
        for (own, other), byte_ranges in plan(ours.shards, theirs.shards).items():
            routes[own].append(PeerRoute(theirs.endpoints[other], list(byte_ranges)))
    else:
        for (other, own), byte_ranges in plan(theirs.shards, ours.shards).items():
            turned = [
                (byte_range.tensor, byte_range.target, byte_range.source, byte_range.width)
                for byte_range in byte_ranges
            ]
            routes[own].append(PeerRoute(theirs.endpoints[other], turned))
    return [msgspec.msgpack.encode(each) for each in routes]
