"""Serves MooncakeConnectorV1: the prefiller runs first, and the decoder pulls its blocks."""

import asyncio
import secrets

from ascend_overlay.connectors.proxy.answers import BufferedResponse, ChunkHandler, ClientStream
from ascend_overlay.connectors.proxy.backends import Backend, logger
from ascend_overlay.connectors.proxy.clock import AsyncClock
from ascend_overlay.connectors.proxy.errors import RequestError
from ascend_overlay.connectors.proxy.forwarding import Forwarder
from ascend_overlay.connectors.proxy.merging import CompletionMerger
from ascend_overlay.connectors.proxy.release import BlockReleaser
from ascend_overlay.connectors.proxy.request import ProxyRequest
from ascend_overlay.connectors.transport.addresses import Address

# Of one list. Each takes a connection, and a place in the queues ahead of other clients.
MAX_CONCURRENT_PROMPTS = 128


class PullProtocol:
    def __init__(self, forwarder: Forwarder, clock: AsyncClock) -> None:
        self._forwarder = forwarder
        self._releasers = {each: BlockReleaser(clock) for each in forwarder.prefillers.backends}

    async def complete(
        self, request: ProxyRequest, stream: ClientStream
    ) -> BufferedResponse | None:
        """Return the answer, or None after writing it to `stream`."""
        if len(request.prompt_list) > 1:
            return await self._complete_list(request, stream)
        return await self._complete_prompt(request, stream.write)

    async def close(self) -> None:
        await asyncio.gather(*(releaser.close() for releaser in self._releasers.values()))

    async def _complete_prompt(
        self, request: ProxyRequest, on_chunk: ChunkHandler
    ) -> BufferedResponse | None:
        # The proxy names the lease, so that it can release it even if the answer is lost.
        lease_id = secrets.token_hex(16)
        params = {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": lease_id}
        attempted: list[Backend] = []
        try:
            prefiller, offer = await self._forwarder.prefill(request, params, attempted.append)
            if offer is None:
                logger.debug("%s kept no blocks: the decoder computes the prompt.", prefiller.url)
            elif offer.get("remote_request_id") == lease_id:
                engine = Address(offer["remote_host"], offer["remote_port"])
                self._releasers[prefiller].add_engine(engine)
            return await self._forwarder.decode(request, on_chunk, lambda decoder: offer)
        finally:
            for prefiller in attempted:
                self._releasers[prefiller].release(lease_id)

    async def _complete_list(
        self, request: ProxyRequest, stream: ClientStream
    ) -> BufferedResponse | None:
        """Serve each prompt as a request of its own, and merge the answers.

        A finished prefill holds its blocks until a decoder has loaded them. If it had to wait for
        the rest of the list, it could hold the very blocks that the rest needs.
        """
        merger = CompletionMerger(request, stream)
        limit = asyncio.Semaphore(MAX_CONCURRENT_PROMPTS)

        async def complete(index: int) -> BufferedResponse | None:
            async with limit:
                part = request.for_prompt(index)
                answer = await self._complete_prompt(part, merger.chunk_handler(index))
            if answer is None:
                merger.check_stream_complete(index)
            elif answer.status != 200:
                raise RequestError(answer)
            return answer

        tasks = [asyncio.create_task(complete(n)) for n in range(len(request.prompt_list))]
        try:
            answers = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        if all(answers):
            return merger.merge([answer for answer in answers if answer])
        await merger.end_stream()
        return None
