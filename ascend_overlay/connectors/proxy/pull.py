"""The pull protocol: the prefiller first, and then the decoder with what it answered."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web

from ascend_overlay.connectors.failure import CALLED_OFF, TransferError
from ascend_overlay.connectors.proxy.backends import Backend, Fleet, logger
from ascend_overlay.connectors.proxy.call import Call, for_prefill
from ascend_overlay.connectors.proxy.forwarding import prefill, relay
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.dialer import Dialer
from ascend_overlay.connectors.transport.messages import Release, Update, Verdicts


class PullProtocol:
    def __init__(self, session: aiohttp.ClientSession, prefillers: Fleet, decoders: Fleet) -> None:
        self._session, self._prefillers, self._decoders = session, prefillers, decoders
        self._dialer = Dialer()

    async def complete(self, request: web.Request, call: Call) -> web.StreamResponse:
        tickets: dict[Backend, list[str]] = {}
        prefills = [
            asyncio.create_task(self._prefill(call, body, tickets)) for body in call.prompts
        ]
        try:
            found = enumerate(await asyncio.gather(*prefills))
            # By the ids that the decoder will give the prompts, as two of them may be equal.
            offers = {f"cmpl-{call.headers['X-Request-Id']}-{n}": each for n, each in found if each}
            body = dict(call.body)
            if offers:
                batch = {"batch_kv_transfer_params": offers} if len(prefills) > 1 else {}
                body["kv_transfer_params"] = next(iter(offers.values())) | batch
            return await relay(self._session, self._decoders, request, call.headers, body)
        finally:
            for task in prefills:
                task.cancel()
            self._give_up(tickets)

    async def _prefill(
        self, call: Call, body: dict[str, Any], tickets: dict[Backend, list[str]]
    ) -> dict[str, Any] | None:
        # Named here, so that it can be given up even if the answer never gets to us.
        ticket = secrets.token_hex(16)
        params = {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": ticket}
        backend, offer = await prefill(
            self._session,
            self._prefillers,
            call,
            for_prefill(body, params),
            lambda backend: tickets.setdefault(backend, []).append(ticket),
        )
        if not isinstance(offer, dict):
            logger.debug("%s kept no blocks, so the decoder computes the prompt.", backend.url)
            return None
        if offer.get("remote_request_id") == ticket:
            backend.engines.add(Address(offer["remote_host"], offer["remote_port"]))
        return offer

    def _give_up(self, tickets: dict[Backend, list[str]]) -> None:
        """Else the blocks would wait out their timeout. A ticket that is claimed is not touched."""
        for backend, names in tickets.items():
            update = Update([], [Release(name, "proxy", CALLED_OFF) for name in names])
            for engine in backend.engines if backend.is_healthy else ():
                asyncio.get_running_loop().run_in_executor(None, self._send, engine, update)

    def _send(self, engine: Address, update: Update) -> None:
        with suppress(TransferError), self._dialer.connection(engine) as connection:
            connection.ask(update, Verdicts)
