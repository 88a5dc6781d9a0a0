"""Serves MooncakeConnectorV1: the prefiller runs first, and the decoder pulls its blocks."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web

from ascend_overlay.connectors.failure import CALLED_OFF, TransferError
from ascend_overlay.connectors.proxy.backends import Backend, BackendGroup, logger
from ascend_overlay.connectors.proxy.forwarding import forward, prefill
from ascend_overlay.connectors.proxy.request import ProxyRequest, prefill_body
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.dialer import Dialer
from ascend_overlay.connectors.transport.messages import Release, Update, Verdicts


class PullProtocol:
    def __init__(
        self, session: aiohttp.ClientSession, prefillers: BackendGroup, decoders: BackendGroup
    ) -> None:
        self._session, self._prefillers, self._decoders = session, prefillers, decoders
        self._dialer = Dialer()

    async def complete(self, request: web.Request, proxied: ProxyRequest) -> web.StreamResponse:
        tickets: dict[Backend, list[str]] = {}
        prefills = [
            asyncio.create_task(self._prefill(proxied, body, tickets))
            for body in proxied.prompt_bodies
        ]
        try:
            found = enumerate(await asyncio.gather(*prefills))
            # By the ids that the decoder will give the prompts, as two of them may be equal.
            offers = {
                f"cmpl-{proxied.headers['X-Request-Id']}-{n}": each for n, each in found if each
            }
            body = dict(proxied.body)
            if offers:
                batch = {"batch_kv_transfer_params": offers} if len(prefills) > 1 else {}
                body["kv_transfer_params"] = next(iter(offers.values())) | batch
            return await forward(self._session, self._decoders, request, proxied.headers, body)
        finally:
            for task in prefills:
                task.cancel()
            self._release_blocks(tickets)

    async def _prefill(
        self, proxied: ProxyRequest, body: dict[str, Any], tickets: dict[Backend, list[str]]
    ) -> dict[str, Any] | None:
        # The proxy names the ticket, so that it can release it even if the answer is lost.
        ticket = secrets.token_hex(16)
        params = {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": ticket}
        backend, offer = await prefill(
            self._session,
            self._prefillers,
            proxied,
            prefill_body(body, params),
            lambda backend: tickets.setdefault(backend, []).append(ticket),
        )
        if not isinstance(offer, dict):
            logger.debug("%s kept no blocks, so the decoder computes the prompt.", backend.url)
            return None
        if offer.get("remote_request_id") == ticket:
            backend.side_channels.add(Address(offer["remote_host"], offer["remote_port"]))
        return offer

    def _release_blocks(self, tickets: dict[Backend, list[str]]) -> None:
        """Free the prefillers' blocks now, not at their timeout. Claimed ones are not affected."""
        for backend, names in tickets.items():
            update = Update([], [Release(name, "proxy", CALLED_OFF) for name in names])
            for engine in backend.side_channels if backend.is_healthy else ():
                asyncio.get_running_loop().run_in_executor(None, self._send, engine, update)

    def _send(self, engine: Address, update: Update) -> None:
        with suppress(TransferError), self._dialer.connection(engine) as connection:
            connection.ask(update, Verdicts)
