"""The messages between prefillers and decoders, in wire version 1.

Tags, the encoded names of struct fields and the order of tuple fields are all on the wire, and must
not change within a version.
"""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from ascend_overlay.connectors.cache_groups import CacheGroup
from ascend_overlay.connectors.draft_cache import DraftCache
from ascend_overlay.connectors.errors import CANCELLED, TransferFailure
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.kv_cache.block_layout import BlockBytes

VERSION = 1
MAX_BYTES = 16 * 2**20

Name = Annotated[str, Meta(min_length=1, max_length=128)]
Count = Annotated[int, Meta(ge=0, lt=2**48)]
ChannelKind = Literal["host", "device"]


class Message(Struct, frozen=True, tag_field="type"):
    """The base of all messages."""


class Heartbeat(Message, frozen=True, tag="Alive"):
    """Says that the answer is still being worked on."""


class Refused(Message, frozen=True, tag="Refused"):
    """Answers any request that failed."""

    reason: str


# Between schedulers.


class Endpoint(Struct, frozen=True, rename={"channels": "lanes"}):
    """The addresses of one worker's transfer server and channels."""

    address: Address
    channels: dict[ChannelKind, Address]
    slot_bytes: Count


class DescribeRequest(Message, frozen=True, tag="Hello"):
    """Asks an engine for its EngineDescription."""

    engine: Name  # new at each start, so that a restart shows


class EngineDescription(Message, frozen=True, tag="Description", omit_defaults=True):
    """An engine's model and cache layout, with one shard and one endpoint for each worker."""

    connector: str
    protocol: str
    model: str
    dtype: str
    groups: list[CacheGroup]
    shards: list[list[BlockBytes]]
    endpoints: list[Endpoint]
    draft: DraftCache | None = None  # whose layers are among the shards


class ClaimRequest(NamedTuple):
    """Makes or renews a claim on a lease."""

    lease_id: Name
    claim_id: Name
    prompt: Name


class ClaimRelease(NamedTuple):
    """Gives up a claim on a lease."""

    lease_id: Name
    claim_id: Name
    error: str | None  # None says that every byte was pushed


class LeaseUpdate(Message, frozen=True, tag="Update", rename={"claims": "holds"}):
    """Carries all of one engine's claims and releases to one peer."""

    claims: list[ClaimRequest]  # new claims, and those to keep alive
    releases: list[ClaimRelease]


class Granted(Message, frozen=True, tag="Granted"):
    """Accepts a claim."""

    start: Count  # the first token to transfer, as the issuer has the earlier ones


class AlreadyUsed(Message, frozen=True, tag="Spent"):
    """Declines a claim, without an error, as the lease has served another request."""


class ClaimReplies(Message, frozen=True, tag="Verdicts"):
    """Answers a LeaseUpdate."""

    items: list[Granted | AlreadyUsed | Refused]  # one for each claim


# Between workers, in this order: TransferRequest, Staged, Moved, Done.


class Chunk(NamedTuple):
    """A byte range of each row of consecutive blocks, in the layout of the worker that is asked."""

    tensor: str
    first: Count
    blocks: Count
    column: Count
    width: Count


class TransferRequest(
    Message, frozen=True, tag="Carry", rename={"lease_id": "ticket", "channel": "lane"}
):
    """Asks a worker for a staging slot: filled with `pieces` for a pull, or empty for a push."""

    lease_id: Name
    channel: ChannelKind
    pieces: list[Chunk]  # none asks for the probe payload


class Staged(Message, frozen=True, tag="Staged"):
    """Gives the address of that slot."""

    address: Annotated[int, Meta(ge=0)]


class Moved(Message, frozen=True, tag="Moved"):
    """Says that Mooncake has read or written the slot."""


class Done(Message, frozen=True, tag="Done"):
    """Confirms the transfer. To a reader, it says that the slot was not reused meanwhile."""


def decode_failure(reason: str) -> TransferFailure:
    """Convert a peer's text to a TransferFailure. Version 1 has no field for its kind."""
    return CANCELLED if reason == CANCELLED.reason else TransferFailure(reason)


AnyMessage = (
    Heartbeat
    | Refused
    | DescribeRequest
    | EngineDescription
    | LeaseUpdate
    | ClaimReplies
    | TransferRequest
    | Staged
    | Moved
    | Done
)
