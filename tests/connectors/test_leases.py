"""Leases expire and are renewed on time. The clock is the test's, and no engine runs."""

import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from ascend_overlay.connectors.disagg.leases import (
    LEASE_SECONDS,
    RENEWAL_SECONDS,
    LeaseClient,
    LeaseTable,
)
from ascend_overlay.connectors.disagg.params import Offer
from ascend_overlay.connectors.errors import CANCELLED, TransferFailure
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import (
    AlreadyUsed,
    ClaimRelease,
    ClaimRequest,
    EngineDescription,
    Granted,
    LeaseUpdate,
)
from ascend_overlay.connectors.transport.peers import AllowedPeers
from ascend_overlay.connectors.transport.rpc import Listener
from tests.support.clock import ManualClock
from tests.support.deployment import next_port

UNCLAIMED_SECONDS = 480
NO_CACHE = EngineDescription("", "", "", "", [], [], [])


@pytest.fixture
def clock():
    return ManualClock()


def _issued(clock, is_pushed=False):
    leases = LeaseTable(UNCLAIMED_SECONDS, is_pushed, clock)
    assert leases.issue("lease", "prompt", 32)
    return leases


def _claim(leases, claim_id):
    (reply,) = leases.update(LeaseUpdate([ClaimRequest("lease", claim_id, "prompt")], [])).items
    return reply


def _release(leases, claim_id, error=None):
    leases.update(LeaseUpdate([], [ClaimRelease("lease", claim_id, error)]))
    return leases.take_ended()


def _expiry(leases, clock, seconds):
    """Check that the lease ends just after `seconds` from now, and return the reason."""
    clock.seconds += seconds
    assert leases.take_ended() == {}
    clock.seconds += 0.5
    return leases.take_ended()["lease"].reason


@pytest.mark.parametrize("is_pushed", [False, True])
def test_an_unclaimed_lease_expires_and_a_late_claim_learns_why(clock, is_pushed):
    leases = _issued(clock, is_pushed)
    reason = _expiry(leases, clock, UNCLAIMED_SECONDS)
    assert "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT" in reason
    assert _claim(leases, "late").reason == reason


def test_a_lease_lives_for_as_long_as_any_claim_is_renewed(clock):
    leases = _issued(clock)
    _claim(leases, "silent")
    for clock.seconds in range(10, 2000, 10):
        assert (leases.take_ended(), _claim(leases, "live")) == ({}, Granted(32))
    assert "silent for 15 s" in _expiry(leases, clock, LEASE_SECONDS)


def test_a_lease_ends_with_its_last_claim_and_once(clock):
    leases = _issued(clock)
    assert _claim(leases, "a") == _claim(leases, "b") == Granted(32)
    assert [_release(leases, claim) for claim in "aaxbb"] == [{}, {}, {}, {"lease": None}, {}]
    assert _claim(leases, "c") == AlreadyUsed()


def test_a_lease_that_was_released_early_is_never_issued(clock):
    leases = LeaseTable(UNCLAIMED_SECONDS, False, clock)
    _release(leases, "proxy")
    assert not leases.issue("lease", "prompt", 0)


def test_only_a_claimant_can_say_that_all_was_pushed(clock):
    leases = _issued(clock, is_pushed=True)
    assert _release(leases, "stranger") == {}  # another prefiller may still come
    leases.expect_claim("lease")
    assert leases.take_ended() == {"lease": TransferFailure("nothing was pushed")}


def test_a_prefiller_that_answers_and_never_claims_is_not_waited_for(clock):
    leases = _issued(clock, is_pushed=True)
    leases.expect_claim("lease")
    assert "sent nothing" in _expiry(leases, clock, LEASE_SECONDS)


def test_another_prefiller_may_push_after_one_has_failed(clock):
    leases = _issued(clock, is_pushed=True)
    _claim(leases, "first")
    assert _release(leases, "first", "it broke") == {}
    _claim(leases, "second")
    assert _release(leases, "second") == {"lease": None}


@pytest.fixture
def peers(clock):
    """A client with a granted claim, and the table that it reaches over TCP."""
    leases, address = _issued(clock), Address("127.0.0.1", next_port())

    def answer(_, message):
        return leases.update(message) if isinstance(message, LeaseUpdate) else NO_CACHE

    with (
        closing(LeaseClient(NO_CACHE, AllowedPeers([]), False, clock)) as client,
        ExitStack() as listening,
    ):

        def listen():
            listening.enter_context(closing(Listener(address, answer)))

        listen()
        claim = client.prepare(Offer("engine", *address, "lease", "prompt"))
        client.make(claim)
        _until(clock.has_sleeper)
        assert (claim.start, claim.error) == (32, None)
        yield SimpleNamespace(
            leases=leases, client=client, claim=claim, listen=listen, cut_off=listening.close
        )


def _until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.002)


def test_the_client_renews_its_claim_until_it_releases_it(peers, clock):
    while clock.seconds < 3 * LEASE_SECONDS:
        clock.seconds += RENEWAL_SECONDS
        _until(clock.has_sleeper)
        assert peers.leases.take_ended() == {}
    peers.client.release(peers.claim, CANCELLED)
    _until(lambda: not peers.leases.is_open("lease"))
    assert peers.leases.take_ended() == {"lease": None}


def test_both_sides_notice_when_a_renewal_cannot_arrive(peers, clock):
    peers.cut_off()
    assert "silent" in _expiry(peers.leases, clock, LEASE_SECONDS)
    _until(lambda: peers.claim.error)
    assert "cannot be reached" in peers.claim.error.reason


@pytest.mark.parametrize(
    "failure", [CANCELLED, TransferFailure("it broke")], ids=["cancelled", "failed"]
)
def test_a_cancellation_reaches_the_claimant_as_one(peers, clock, failure):
    peers.leases.end("lease", failure)
    clock.seconds += RENEWAL_SECONDS
    _until(lambda: peers.claim.error)
    assert peers.claim.error.kind is failure.kind
    assert peers.claim.error.reason.endswith(failure.reason)


@pytest.mark.parametrize(("away_seconds", "arrives"), [(599, True), (600, False)])
def test_a_release_is_retried_for_ten_minutes(peers, clock, away_seconds, arrives):
    def retrying():
        return [thread for thread in clock.waiting.copy() if thread.name == "kv-releases"]

    peers.cut_off()
    peers.client.release(peers.claim, None)
    _until(retrying)
    (thread,) = retrying()
    clock.seconds += away_seconds
    _until(lambda: clock.has_sleeper() or not thread.is_alive())
    peers.listen()
    clock.seconds += 1
    thread.join(30)
    assert peers.leases.is_open("lease") != arrives
