"""Leases on a request's blocks: the issuer's table of them, and the client that claims them."""

import secrets
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from cachetools import FIFOCache

from ascend_overlay.connectors.clock import Clock
from ascend_overlay.connectors.disagg.params import Offer
from ascend_overlay.connectors.disagg.reshard import check_compatible, plan, without_draft
from ascend_overlay.connectors.disagg.transfer_client import PeerRoute
from ascend_overlay.connectors.errors import TransferError, TransferFailure, failure_of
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
    decode_failure,
)
from ascend_overlay.connectors.transport.peers import AllowedPeers, own_host
from ascend_overlay.connectors.transport.releases import ReleaseSender
from ascend_overlay.connectors.transport.rpc import Connection, ConnectionPool
from ascend_overlay.logger import logger

LEASE_SECONDS = 15.0  # after which a claim expires, unless it is renewed
RENEWAL_SECONDS = 2.0
_RELEASE_RETRY_SECONDS = 600.0  # longer than the default timeout of unclaimed blocks


@dataclass
class _Lease:
    prompt: str
    start: int
    deadline: float  # for the first claim
    overdue: TransferFailure  # if that deadline passes
    claims: dict[str, float] = field(default_factory=dict)  # each one's expiry, by its id
    may_be_retried: bool = False  # the proxy can still try another prefiller
    error: TransferFailure | None = None  # of the last prefiller


class LeaseTable:
    """The leases that this engine has issued. Each ends when its last claim is released or expires.

    Several requests may claim one lease, as the samples of one prompt do.
    """

    def __init__(self, unclaimed_seconds: float, is_pushed: bool, clock: Clock) -> None:
        self._clock = clock
        self._unclaimed_seconds, self._is_pushed = unclaimed_seconds, is_pushed
        self._lock = threading.Condition()
        self._open: dict[str, _Lease] = {}
        self._ended: dict[str, TransferFailure | None] = {}
        self._past: FIFOCache[str, TransferFailure | None] = FIFOCache(16384)

    def is_open(self, lease_id: str) -> bool:
        with self._lock:
            return lease_id in self._open

    def issue(self, lease_id: str, prompt: str, start: int) -> bool:
        """Open a lease, and return False if a proxy has already released that id."""
        seconds = self._unclaimed_seconds
        overdue = TransferFailure(
            f"nobody claimed the blocks in {seconds:g} s (VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT)"
        )
        with self._lock:
            if lease_id not in self._past:
                self._open[lease_id] = _Lease(
                    prompt,
                    start,
                    self._clock.now() + seconds,
                    overdue,
                    may_be_retried=self._is_pushed,
                )
            return lease_id in self._open

    def expect_claim(self, lease_id: str) -> None:
        """Shorten the wait for a claim, as the prefiller has answered the proxy."""
        with self._lock:
            if lease := self._open.get(lease_id):
                lease.may_be_retried = False
                if lease.error and not lease.claims:
                    self._end(lease_id, lease.error)
                lease.deadline = min(lease.deadline, self._clock.now() + LEASE_SECONDS)
                lease.overdue = TransferFailure(
                    "the prefiller answered, and sent nothing. Check its kv_connector"
                )

    def end(self, lease_id: str, error: TransferFailure | None) -> None:
        with self._lock:
            self._end(lease_id, error)

    def wait_for_an_end(self, seconds: float) -> None:
        """Block for up to `seconds` of real time, until an open lease ends."""
        with self._lock:
            if self._open:
                self._lock.wait_for(lambda: self._ended, seconds)

    def take_ended(self) -> dict[str, TransferFailure | None]:
        """Expire overdue leases, and return all that ended since the last call, with any error."""
        now = self._clock.now()
        with self._lock:
            for lease_id, lease in list(self._open.items()):
                if lease.claims and max(lease.claims.values()) < now:
                    self._end(
                        lease_id,
                        TransferFailure(f"the peer has been silent for {LEASE_SECONDS:g} s"),
                    )
                elif not lease.claims and lease.deadline < now:
                    self._end(lease_id, lease.overdue)
            ended, self._ended = self._ended, {}
        return ended

    def update(self, update: LeaseUpdate) -> ClaimReplies:
        """Apply a peer's claims and releases."""
        with self._lock:
            replies = ClaimReplies([self._grant(request) for request in update.claims])
            for release in update.releases:
                self._release(release)
        return replies

    def _grant(self, request: ClaimRequest) -> Granted | AlreadyUsed | Refused:
        lease = self._open.get(request.lease_id)
        if lease is None:
            error = self._past.get(
                request.lease_id, TransferFailure("it knows no such remote_request_id")
            )
            return Refused(error.reason) if error else AlreadyUsed()
        if lease.prompt != request.prompt:
            return Refused("that remote_request_id is for another prompt")
        lease.claims[request.claim_id] = self._clock.now() + LEASE_SECONDS
        lease.error = None
        return Granted(lease.start)

    def _release(self, release: ClaimRelease) -> None:
        lease_id = release.lease_id
        error = None if release.error is None else decode_failure(release.error)
        lease = self._open.get(lease_id)
        if lease is None:  # late, repeated, or a proxy's that came before the prefill ended
            self._past.setdefault(lease_id, None)
            return
        held = lease.claims.pop(release.claim_id, None) is not None
        if held and error is None and self._is_pushed:
            self._end(lease_id, None)
        elif not lease.claims:
            lease.error = (
                (error or TransferFailure("nothing was pushed")) if self._is_pushed else None
            )
            if not lease.may_be_retried:
                self._end(lease_id, lease.error)

    def _end(self, lease_id: str, error: TransferFailure | None) -> None:
        if self._open.pop(lease_id, None):
            self._ended[lease_id] = self._past[lease_id] = error
            self._lock.notify_all()


class PeerEngine(NamedTuple):
    address: Address
    engine_id: str


@dataclass(eq=False)
class Claim:
    """One request's claim on a peer's lease. The client's thread fills in the peer's answer."""

    engine: PeerEngine
    request: ClaimRequest
    answered: threading.Event = field(default_factory=threading.Event)
    start: int | None = None  # once granted
    routes: list[bytes] = field(default_factory=list)
    error: TransferFailure | None = None


@dataclass
class _Peer:
    claims: set[Claim] = field(default_factory=set)
    releases: list[ClaimRelease] = field(default_factory=list)
    changed: threading.Event = field(default_factory=threading.Event)


class LeaseClient:
    """Claims other engines' leases. A thread for each peer renews them, as steps may be long."""

    def __init__(
        self, ours: EngineDescription, peers: AllowedPeers, pushes: bool, clock: Clock
    ) -> None:
        self._clock = clock
        self._ours, self._allowed, self._pushes = ours, peers, pushes
        self._connections = ConnectionPool()
        self._late_releases = ReleaseSender(clock, _RELEASE_RETRY_SECONDS)
        self._lock = threading.Lock()
        self._peers: dict[PeerEngine, _Peer] = {}
        self._threads: list[threading.Thread] = []
        self._routes: FIFOCache[tuple[PeerEngine, str], list[bytes]] = FIFOCache(256)

    def describe_as(self, ours: EngineDescription) -> None:
        """Compare each peer anew, with an engine that has other weights."""
        self._ours = ours

    @staticmethod
    def prepare(offer: Offer) -> Claim:
        """Return a claim for `offer`, without sending it."""
        request = ClaimRequest(
            str(offer.remote_request_id), secrets.token_hex(8), str(offer.prompt)
        )
        return Claim(PeerEngine(offer.address, str(offer.remote_engine_id)), request)

    def make(self, claim: Claim) -> None:
        """Send `claim` in the background, and renew it until it is released."""
        with self._lock:
            self._peer(claim.engine).claims.add(claim)

    def release(self, claim: Claim, error: TransferFailure | None) -> None:
        with self._lock:
            peer = self._peer(claim.engine)
            peer.claims.discard(claim)
            peer.releases.append(
                ClaimRelease(
                    claim.request.lease_id, claim.request.claim_id, error.reason if error else None
                )
            )

    def close(self) -> None:
        self._connections.close()
        with self._lock:
            for peer in self._peers.values():
                peer.changed.set()
        for thread in self._threads:
            thread.join()
        self._late_releases.close()

    def _peer(self, engine: PeerEngine) -> _Peer:
        if engine not in self._peers:
            self._peers[engine] = _Peer()
            thread = threading.Thread(None, self._renew_loop, "kv-claims", [engine], daemon=True)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()
        self._peers[engine].changed.set()
        return self._peers[engine]

    def _renew_loop(self, engine: PeerEngine) -> None:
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
                with self._connections.connection(engine.address) as connection:
                    self._update(connection, engine, claims, releases)
            except Exception as error:
                for claim in claims:
                    claim.error = failure_of(error)
                if releases:
                    self._late_releases.send(engine.address, releases)
            for claim in claims:
                claim.answered.set()
            if not all(claim.error for claim in claims):
                self._clock.wait(peer.changed, RENEWAL_SECONDS)

    def _update(
        self,
        connection: Connection,
        engine: PeerEngine,
        claims: list[Claim],
        releases: list[ClaimRelease],
    ) -> None:
        pair = engine, self._ours.model
        routes = self._routes.get(pair)
        if claims and routes is None:
            routes = self._route(
                connection.ask(DescribeRequest(engine.engine_id), EngineDescription)
            )
            with self._lock:
                self._routes[pair] = routes
        update = LeaseUpdate([claim.request for claim in claims], releases)
        for claim, reply in zip(claims, connection.ask(update, ClaimReplies).items, strict=True):
            if isinstance(reply, Granted):
                claim.routes, claim.start = routes or [], reply.start
            elif isinstance(reply, Refused):
                claim.error = connection.failure_in(reply)

    def _route(self, theirs: EngineDescription) -> list[bytes]:
        """Check that the peer is compatible and allowed, and return our workers' routes to it."""
        ours = self._ours
        if ours.draft != theirs.draft:
            if (theirs if self._pushes else ours).draft:
                logger.warning(
                    "The prefiller does not have the decoder's draft model, so the draft sees no "
                    "prompt. The text is the same, but fewer drafts are accepted. Give both the "
                    "same --speculative-config; only num_speculative_tokens may differ."
                )
            ours, theirs = without_draft(ours), without_draft(theirs)
        check_compatible(ours, theirs)
        for endpoint in theirs.endpoints:
            for address in endpoint.address, *endpoint.channels.values():
                self._allowed.check(address.host)
                if (":" in address.host) != (":" in own_host()):
                    raise TransferError(
                        f"this server is at {own_host()} and its peer at {address.host}. Mooncake "
                        "speaks only one of IPv4 and IPv6, so use one in both VLLM_HOST_IPs"
                    )
        return encode_routes(ours, theirs, self._pushes)


def encode_routes(ours: EngineDescription, theirs: EngineDescription, pushes: bool) -> list[bytes]:
    """Return, for each of our workers, its encoded list of PeerRoutes."""
    routes: list[list[PeerRoute]] = [[] for _ in ours.shards]
    if pushes:
        for (own, other), byte_ranges in plan(ours.shards, theirs.shards).items():
            routes[own].append(PeerRoute(theirs.endpoints[other], byte_ranges))
    else:
        for (other, own), byte_ranges in plan(theirs.shards, ours.shards).items():
            turned = [each._replace(ours=each.theirs, theirs=each.ours) for each in byte_ranges]
            routes[own].append(PeerRoute(theirs.endpoints[other], turned))
    return [msgspec.msgpack.encode(each) for each in routes]
