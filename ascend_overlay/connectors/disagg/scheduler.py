"""What the scheduler sides of both prefill/decode connectors share."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from vllm import envs
from vllm.v1.request import RequestStatus

from ascend_overlay.connectors.base import Introduction, SchedulerSide
from ascend_overlay.connectors.cache_groups import Blocks, pick
from ascend_overlay.connectors.disagg.leases import Claim, Claims, Tickets
from ascend_overlay.connectors.disagg.params import Offer, Params, ParamsReader
from ascend_overlay.connectors.disagg.settings import PUSH, read_disagg_settings
from ascend_overlay.connectors.disagg.worker import Serve, Ship, issues_tickets
from ascend_overlay.connectors.errors import CALLED_OFF, TransferError, logger
from ascend_overlay.connectors.hashing import PrefixHashes
from ascend_overlay.connectors.jobs import Terms
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import Description, Hello, Message, Update
from ascend_overlay.connectors.transport.peers import own_host
from ascend_overlay.connectors.transport.rpc import Connection, Listener


@dataclass(eq=False)
class Transfer:
    """One request's part in a handover. The decoder computes the prompt's last token itself."""

    request: Any
    params: Params
    tokens: int  # the others
    prompt: str  # their digest; empty if they cannot be handed over
    is_due: bool  # the handover is still to come
    cached: int = 0  # tokens that the decoder has, or that the prefiller has pushed
    claim: Claim | None = None
    ticket: str | None = None
    loans: set[int] = field(default_factory=set)


class DisaggScheduler(SchedulerSide):
    def __init__(self, config: Any, manager: Any, workers: list[Introduction]) -> None:
        super().__init__(config, manager, workers)
        transfer, parallel = config.kv_transfer_config, config.parallel_config
        self.settings, self._reader = read_disagg_settings(transfer), ParamsReader(transfer)
        self._pushes = transfer.kv_connector == PUSH
        self._description = Description(
            transfer.kv_connector,
            self.settings.protocol,
            self.model,
            self.dtype,
            self.groups,
            [worker.tensors for worker in workers],
            [worker.endpoint for worker in workers if worker.endpoint],
        )
        self.transfers: dict[str, Transfer] = {}
        self.claimants: set[Transfer] = set()
        self.claims = Claims(self._description, self._reader.peers, self._pushes)
        self.tickets = Tickets(envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT, self._pushes)
        self._lent: dict[str, int] = {}  # by ticket
        self._engine, self._listener = secrets.token_hex(16), None
        if issues_tickets(transfer):
            port = transfer.kv_port + parallel.data_parallel_index * len(workers)
            self._listener = Listener(Address(own_host(), port), self._answer)

    def add(self, request: Any) -> None:
        try:
            params = self._reader.read(request.kv_transfer_params, request.max_tokens)
        except TransferError as error:  # only a request that went past the front end's check
            self.failures[request.request_id] = f"Bad kv_transfer_params: {error}."
            return
        if params is None:
            return
        tokens = request.num_prompt_tokens - 1
        # vLLM's names for a picture may differ between the two servers.
        hashes = PrefixHashes(request, tokens, with_pictures=False)
        prompt = hashes[tokens] if _can_hand_over(request, tokens) else ""
        transfer = Transfer(request, params, tokens, prompt, is_due=bool(prompt))
        self.transfers[request.request_id] = transfer
        if params.do_remote_decode == self._pushes:
            self._claim(transfer)
        if params.do_remote_decode and transfer.is_due:
            self._drop_last_token(request)

    def plan(self, step: Any) -> None:
        for ticket, error in self.tickets.take_ended().items():
            self.orders.ends[self._lent.pop(ticket)] = error
        for transfer in list(self.claimants):
            if transfer.claim and transfer.claim.error:
                self.give_up(transfer, transfer.claim.error)

    def close(self) -> None:
        self.claims.close()
        if self._listener:
            self._listener.close()

    def blocks(self, transfer: Transfer, positions: list[range]) -> Blocks:
        """A state's position is 0 to peers, whose blocks for it may be of another size."""
        picked = pick(self.tables(transfer.request), positions)
        return tuple(
            dict(enumerate(ids.values())) if group.is_state else ids
            for group, ids in zip(self.groups, picked, strict=True)
        )

    def needed(self, transfer: Transfer, start: int) -> list[range]:
        return [group.needed(start, transfer.tokens) for group in self.groups]

    def lend(self, transfer: Transfer, blocks: Blocks, settled: Callable[..., None]) -> Terms:
        def settle(error: str | None) -> None:
            transfer.loans.remove(terms.number)
            settled(transfer, error)

        if transfer.params.do_remote_decode:
            terms = self.ledger.lend(blocks, "out", settle)
        else:
            terms = self.ledger.lend(blocks, "in", settle, transfer.request.request_id)
        transfer.loans.add(terms.number)
        return terms

    def serve(self, transfer: Transfer, ticket: str, terms: Terms) -> dict[str, Any]:
        """Gives the kv_transfer_params for the peer."""
        assert self._listener
        transfer.ticket, self._lent[ticket] = ticket, terms.number
        self.orders.items.append(Serve(terms, ticket))
        offer = Offer(self._engine, *self._listener.address, ticket, transfer.prompt)
        flags = {"do_remote_prefill": not self._pushes, "do_remote_decode": self._pushes}
        return flags | msgspec.structs.asdict(offer)

    def ship(self, transfer: Transfer, terms: Terms) -> None:
        assert transfer.claim
        self.orders.items.append(Ship(terms, transfer.claim.hold.ticket, transfer.claim.routes))

    def is_claim_pending(self, transfer: Transfer) -> bool:
        """Afterwards the handover is still due only if the claim was granted."""
        claim = transfer.claim
        if not (claim and transfer.is_due):
            return False
        if not self.has_come(claim.answered):
            return True
        if claim.error or claim.start is None:
            self.give_up(transfer, claim.error)
        return transfer.request.request_id in self.failures

    def release(self, transfer: Transfer, error: str | None) -> None:
        claim, transfer.claim = transfer.claim, None
        self.claimants.discard(transfer)
        if claim:
            self.claims.release(claim, error)

    def give_up(self, transfer: Transfer, error: str | None) -> None:
        """Of a claimant. Without an error, the request just goes on by itself."""
        if error and transfer.is_due and not transfer.loans:  # else settling a loan reports it
            self.ledger.count_failure("out" if self._pushes else "in")
            self.fail(transfer, error)
        transfer.is_due = False
        self.release(transfer, error or CALLED_OFF)
        self.orders.ends |= dict.fromkeys(transfer.loans, error or CALLED_OFF)

    def fail(self, transfer: Transfer, error: str | None) -> None:
        if error in (None, CALLED_OFF):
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
        if transfer.is_due:
            logger.warning(
                "Request %s has the kv_transfer_params of another prompt, and goes on without. "
                "Do both servers have the same tokenizer and chat template?",
                transfer.request.request_id,
            )
        # Not claimed, and only released when the request ends: a sibling may want it.
        transfer.claim = self.claims.prepare(own or next(iter(offers.values())))
        transfer.is_due = False

    def _drop_last_token(self, request: Any) -> None:
        """So that states and windows are left as the decoder needs them."""
        del request.prompt_token_ids[-1], request._all_token_ids[-1]
        request.num_prompt_tokens -= 1
        del request.block_hashes[request.num_tokens // self.manager.block_pool.hash_block_size :]

    def _answer(self, connection: Connection, message: Message) -> Message:
        if isinstance(message, Update):
            return self.tickets.update(message)
        if not isinstance(message, Hello):
            raise TransferError("this port takes only tickets")
        if message.engine != self._engine:
            raise TransferError("it has another remote_engine_id, so it may have restarted")
        return self._description


def has_succeeded(request: Any) -> bool:
    return request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


def external_id(request_id: str) -> str:
    """vLLM puts a sample's number before it, and a random part after."""
    sample, _, rest = request_id.partition("_")
    name = rest if sample.isdigit() and rest else request_id
    return name if envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION else name[:-9]


def _can_hand_over(request: Any, tokens: int) -> bool:
    """Not with prompt logprobs, for which the decoder must compute it all."""
    if tokens < 1 or request.skip_reading_external_kv or request.resumable:
        return False
    places = (item.mm_position for item in request.mm_features)
    return all(place.offset + place.length <= tokens for place in places)
