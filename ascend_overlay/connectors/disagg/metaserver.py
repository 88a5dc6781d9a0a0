"""Tells the proxy that a decoder has blocks ready. Its answer comes only after the prefill."""

import asyncio
import threading
from concurrent.futures import Future
from typing import Any

import aiohttp

from ascend_overlay.connectors.disagg.leases import LeaseTable
from ascend_overlay.connectors.errors import TransferFailure
from ascend_overlay.connectors.transport.rpc import SILENCE_SECONDS

_MAX_QUOTE = 1000


class MetaserverClient:
    """Posts a decoder's leases to the proxy, and ends those for which that fails."""

    def __init__(self, leases: LeaseTable) -> None:
        self._leases = leases
        self._posts: dict[str, Future[None]] = {}
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="kv-metaserver", daemon=True)
        self._thread.start()

    def post(self, lease_id: str, url: str, params: dict[str, Any]) -> None:
        post = asyncio.run_coroutine_threadsafe(self._post(lease_id, url, params), self._loop)
        self._posts[lease_id] = post
        post.add_done_callback(lambda _: self._posts.pop(lease_id, None))

    def cancel(self, lease_id: str) -> None:
        """Close the request for a lease, which tells the proxy to stop the prefill."""
        if post := self._posts.get(lease_id):
            post.cancel()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())

    async def _post(self, lease_id: str, url: str, params: dict[str, Any]) -> None:
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=SILENCE_SECONDS)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout) as session,
                # A redirect could lead outside the allowed peers.
                session.post(url, json=params, allow_redirects=False) as response,
            ):
                if response.status == 200:
                    self._leases.expect_claim(lease_id)
                    return
                text = (await response.content.read(_MAX_QUOTE)).decode(errors="replace")
                error = f"the metaserver answered {response.status}: {text.strip().rstrip('.')}"
        except (aiohttp.ClientError, TimeoutError, ValueError) as cause:
            error = f"the metaserver cannot be reached: {str(cause) or type(cause).__name__}"
        self._leases.end(lease_id, TransferFailure(error))
