"""The pull proxy frees the blocks that no decoder will load, even if it must do so later."""

import asyncio

import pytest

from tests.proxy.backends import hangs, until
from tests.proxy.marks import pull_only

pytestmark = [pytest.mark.anyio, pull_only]


@pytest.fixture
async def proxy(deploy):
    return await deploy(prefillers=1, decoders=1)


async def _abandon_while(proxy, fault):
    """Leave a request whose blocks the prefiller holds, and wait until its release has failed."""
    prefiller, decoder = proxy.backends
    decoder.respond = hangs
    leaving = proxy.in_background(prompt="a")
    await until(lambda: decoder.open_requests)
    prefiller.close_side_channel()
    await fault(prefiller)
    leaving.cancel()
    await until(proxy.clock.has_sleeper)
    assert list(prefiller.held.values()) == ["a"]


@pytest.mark.parametrize("health_status", [200, 503])
async def test_a_release_that_cannot_be_sent_is_sent_later(proxy, health_status):
    async def report_health(prefiller):
        prefiller.health_status = health_status
        await proxy.tick()

    await _abandon_while(proxy, report_health)
    proxy.prefillers[0].open_side_channel()
    await proxy.tick()
    await until(proxy.is_idle)


async def test_a_side_channel_that_stays_away_is_forgotten(proxy, caplog):
    await _abandon_while(proxy, lambda prefiller: proxy.tick())
    await proxy.clock.advance(480)
    await until(lambda: "Giving up on releasing blocks" in caplog.text)
    proxy.prefillers[0].open_side_channel()
    await proxy.tick(2)
    assert not proxy.prefillers[0].released


async def test_blocks_whose_answer_was_lost_are_freed_once_the_side_channel_is_known(proxy):
    prefiller = proxy.prefillers[0]
    respond = prefiller.respond

    async def never_delivers(request, body):
        await respond(request, body)
        await asyncio.Event().wait()

    prefiller.respond = never_delivers
    leaving = proxy.in_background(prompt="first")
    await until(lambda: prefiller.held)
    leaving.cancel()
    await until(lambda: not prefiller.open_requests)
    prefiller.respond = respond
    await proxy.texts(prompt="second")
    await until(proxy.is_idle)
