"""What the scheduler halves of both prefill/decode connectors share."""

import secrets
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec
from vllm import envs
from vllm.v1.request import RequestStatus

from ascend_overlay.connectors.base import ConnectorScheduler, HandshakeMetadata
from ascend_overlay.connectors.cache_groups import Blocks, pick
from ascend_overlay.connectors.clock import REAL_CLOCK, Clock
from ascend_overlay.connectors.disagg.leases import Claim, LeaseClient, LeaseTable
from ascend_overlay.connectors.disagg.params import Offer, ParamsReader, TransferParams
from ascend_overlay.connectors.disagg.settings import PULL, PUSH, read_disagg_settings
from ascend_overlay.connectors.disagg.worker import (
    DisaggCommand,
    ServeBlocks,
    TransferBlocks,
    issues_leases,
)
from ascend_overlay.connectors.errors import CANCELLED, TransferError, TransferFailure
from ascend_overlay.connectors.hashing import PrefixHashes
from ascend_overlay.connectors.jobs import TransferSpec
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import (
    DescribeRequest,
    EngineDescription,
    LeaseUpdate,
    Message,
)
from ascend_overlay.connectors.transport.peers import own_host
from ascend_overlay.connectors.transport.rpc import Connection, Listener
from ascend_overlay.logger import logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


_ID_SUFFIX_LENGTH = 9  # vLLM's InputProcessor.assign_request_id appends "-" and 8 random characters
_DECISIVE_BIAS = 1e4


@dataclass(eq=False)
class Transfer:
    """The state of one request's transfer. The decoder computes the prompt's last token itself."""

    request: "Request"
    params: TransferParams
    tokens: int  # to transfer: all but the last
    prompt: str  # their digest; empty if they cannot be transferred
    is_pending: bool  # the transfer is still to come
    cached: int = 0  # tokens that the decoder has, or that the prefiller has pushed
    claim: Claim | None = None
    lease_id: str | None = None
    jobs: set[int] = field(default_factory=set)


class DisaggScheduler(ConnectorScheduler[DisaggCommand]):
    """Issues or claims a lease for each request that has kv_transfer_params."""

    def __init__(
        self,
        config: "VllmConfig",
        manager: "KVCacheManager",
        workers: list[HandshakeMetadata],
        clock: Clock = REAL_CLOCK,
    ) -> None:
        super().__init__(config, manager, workers, clock)
        transfer, parallel = config.kv_transfer_config, config.parallel_config
        self.settings, self._reader = read_disagg_settings(transfer), ParamsReader(transfer)
        self._pushes = transfer.kv_connector == PUSH
        self._description = EngineDescription(
            PUSH if self._pushes else PULL,  # under whichever name it was asked for
            self.settings.protocol,
            self.model,
            self.dtype,
            self.groups,
            [worker.tensors for worker in workers],
            [worker.endpoint for worker in workers if worker.endpoint],
            self.draft,
        )
        self.transfers: dict[str, Transfer] = {}
        self.claimants: set[Transfer] = set()
        self.claims = LeaseClient(self._description, self._reader.peers, self._pushes, clock)
        self.leases = LeaseTable(envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT, self._pushes, clock)
        self._job_ids: dict[str, int] = {}  # by lease id
        self._engine, self._listener = secrets.token_hex(16), None
        if issues_leases(transfer):
            port = transfer.kv_port + parallel.data_parallel_index * len(workers)
            self._listener = Listener(Address(own_host(), port), self._answer)

    def wake_up(self, model: str) -> None:
        if model == self.model:
            return
        self.model = model
        self._description = msgspec.structs.replace(self._description, model=model)
        self._engine = secrets.token_hex(16)  # as peers compare with an engine only once
        self.claims.describe_as(self._description)
        for transfer in list(self.claimants):  # whose peers were compared with the old weights
            self.give_up(transfer, None)

    def add(self, request: "Request") -> None:
        try:
            params = self._reader.read(request.kv_transfer_params, request.max_tokens)
        except TransferError as error:  # only a request that went past the front end's check
            self.failures[request.request_id] = f"Bad kv_transfer_params: {error}."
            return
        if params is None:
            return
        tokens = request.num_prompt_tokens - 1
        # vLLM's identifiers for an image may differ between the two servers.
        hashes = PrefixHashes(request, tokens, with_mm_features=False)
        prompt = hashes[tokens] if _can_transfer(request, tokens) else ""
        transfer = Transfer(request, params, tokens, prompt, is_pending=bool(prompt))
        self.transfers[request.request_id] = transfer
        if params.do_remote_decode == self._pushes:
            self._claim(transfer)
        if params.do_remote_decode and transfer.is_pending:
            self._drop_last_token(request)

    def plan_step(self, step: "SchedulerOutput") -> None:
        for lease_id, error in self.leases.take_ended().items():
            self.metadata.jobs_to_end[self._job_ids.pop(lease_id)] = error
        for transfer in list(self.claimants):
            if transfer.claim and transfer.claim.error:
                self.give_up(transfer, transfer.claim.error)

    def close(self) -> None:
        self.claims.close()
        if self._listener:
            self._listener.close()

    def blocks(self, transfer: Transfer, positions: list[range]) -> Blocks:
        """Return the blocks at `positions`. A state gets position 0, as peers' sizes may differ."""
        picked = pick(self.tables(transfer.request), positions)
        return tuple(
            dict(enumerate(ids.values())) if group.is_state else ids
            for group, ids in zip(self.groups, picked, strict=True)
        )

    def needed(self, transfer: Transfer, start: int) -> list[range]:
        return [group.needed(start, transfer.tokens) for group in self.groups]

    def pin(
        self,
        transfer: Transfer,
        blocks: Blocks,
        on_finished: Callable[[Transfer, TransferFailure | None], None],
    ) -> TransferSpec:
        """Pin `blocks` for a new job of `transfer`."""

        def finish_job(error: TransferFailure | None) -> None:
            transfer.jobs.remove(spec.job_id)
            on_finished(transfer, error)

        if transfer.params.do_remote_decode:
            spec = self.pinned_blocks.pin(blocks, "out", finish_job)
        else:
            spec = self.pinned_blocks.pin(blocks, "in", finish_job, transfer.request.request_id)
        transfer.jobs.add(spec.job_id)
        return spec

    def serve(self, transfer: Transfer, lease_id: str, spec: TransferSpec) -> dict[str, Any]:
        """Have the workers serve a lease, and return the kv_transfer_params for the peer."""
        assert self._listener
        transfer.lease_id, self._job_ids[lease_id] = lease_id, spec.job_id
        self.metadata.commands.append(ServeBlocks(spec, lease_id))
        offer = Offer(self._engine, *self._listener.address, lease_id, transfer.prompt)
        flags = {"do_remote_prefill": not self._pushes, "do_remote_decode": self._pushes}
        return flags | msgspec.structs.asdict(offer)

    def start_transfer(self, transfer: Transfer, spec: TransferSpec) -> None:
        """Have the workers pull or push the blocks of `spec`."""
        assert transfer.claim
        self.metadata.commands.append(
            TransferBlocks(spec, transfer.claim.request.lease_id, transfer.claim.routes)
        )

    def is_claim_pending(self, transfer: Transfer) -> bool:
        """Return whether the request must wait for its claim. Give up on one that was declined."""
        claim = transfer.claim
        if not (claim and transfer.is_pending):
            return False
        if not self.wait_briefly(claim.answered):
            return True
        if claim.error or claim.start is None:
            self.give_up(transfer, claim.error)
        return transfer.request.request_id in self.failures

    def release(self, transfer: Transfer, error: TransferFailure | None) -> None:
        claim, transfer.claim = transfer.claim, None
        self.claimants.discard(transfer)
        if claim:
            self.claims.release(claim, error)

    def give_up(self, transfer: Transfer, error: TransferFailure | None) -> None:
        """Release a claim and end its jobs. Without an error, the request is computed locally."""
        if error and transfer.is_pending and not transfer.jobs:  # else the job's end reports it
            self.pinned_blocks.count_failure("out" if self._pushes else "in")
            self.fail(transfer, error)
        transfer.is_pending = False
        self.release(transfer, error or CANCELLED)
        self.metadata.jobs_to_end |= dict.fromkeys(transfer.jobs, error or CANCELLED)

    def fail(self, transfer: Transfer, error: TransferFailure | None) -> None:
        """Log a failure, and fail the request unless the decoder is to recompute it."""
        if error is None or error.is_cancelled:
            return
        request = transfer.request
        message = f"The KV transfer failed, as {error}."
        recomputes = self.settings.kv_load_failure_policy == "recompute"
        if transfer.params.do_remote_prefill and recomputes:
            message += " The decoder computes the prompt itself."
        elif not request.is_finished():
            self.failures.setdefault(request.request_id, message)
        logger.warning("Request %s: %s", request.request_id, message)

    def _claim(self, transfer: Transfer) -> None:
        """Claim the offer that is for this request's prompt, if there is one."""
        offers = transfer.params.offers
        own = offers.get(external_id(transfer.request.request_id))
        fitting = (
            each for each in (own, *offers.values()) if each and each.prompt == transfer.prompt
        )
        if offer := next(fitting, None):
            transfer.claim = self.claims.prepare(offer)
            self.claimants.add(transfer)
            self.claims.make(transfer.claim)
            return
        if transfer.is_pending:
            logger.warning(
                "Request %s has the kv_transfer_params of another prompt, and goes on without. "
                "Do both servers have the same tokenizer and chat template?",
                transfer.request.request_id,
            )
        # Not claimed, and only released when the request ends: a sibling may want it.
        transfer.claim = self.claims.prepare(own or next(iter(offers.values())))
        transfer.is_pending = False

    def _drop_last_token(self, request: "Request") -> None:
        """Remove the prompt's last token from vLLM's request.

        The decoder computes that token, so recurrent states and windows must be left as they are
        before it. The records of the connectors' patches name the fields that this changes.
        """
        if self.draft:
            # A drafter reads the sampled token as the one after the prompt. A bias makes that the
            # true one. Unlike a list of allowed tokens, it cannot clash with a grammar.
            request.sampling_params = copy(request.sampling_params)
            request.sampling_params.logit_bias = {request.prompt_token_ids[-1]: _DECISIVE_BIAS}
        del request.prompt_token_ids[-1], request._all_token_ids[-1]
        request.num_prompt_tokens -= 1
        hashed = max(request.num_tokens - self.lookahead, 0)
        del request.block_hashes[hashed // self.manager.block_pool.hash_block_size :]

    def _answer(self, connection: Connection, message: Message) -> Message:
        if isinstance(message, LeaseUpdate):
            return self.leases.update(message)
        if not isinstance(message, DescribeRequest):
            raise TransferError("this port takes only leases")
        if message.engine != self._engine:
            raise TransferError("it has another remote_engine_id, so it may have restarted")
        return self._description


def has_succeeded(request: "Request") -> bool:
    return request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


def external_id(request_id: str) -> str:
    """Return the client's id for a request, without vLLM's sample number and random suffix."""
    sample, _, rest = request_id.partition("_")
    name = rest if sample.isdigit() and rest else request_id
    return name if envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION else name[:-_ID_SUFFIX_LENGTH]


def _can_transfer(request: "Request", tokens: int) -> bool:
    """Return whether the first `tokens` can be transferred.

    They cannot with prompt logprobs, for which the decoder computes them all, or if an image runs
    past them. Nor can embeddings, of which a prefiller cannot leave out the last.
    """
    if request.prompt_embeds is not None:
        return False
    if tokens < 1 or request.skip_reading_external_kv or request.resumable:
        return False
    places = (item.mm_position for item in request.mm_features)
    return all(place.offset + place.length <= tokens for place in places)
