"""All that prefillers and decoders say to each other."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from ascend_overlay.connectors.cache_groups import CacheGroup
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.kv_cache.block_layout import BlockBytes

VERSION = 1
MAX_BYTES = 16 * 2**20

Name = Annotated[str, Meta(min_length=1, max_length=128)]
Count = Annotated[int, Meta(ge=0, lt=2**48)]
ChannelKind = Literal["host", "device"]


class Message(Struct, frozen=True, tag_field="type"):
    pass


class Heartbeat(Message, frozen=True, tag="Alive"):
    """The answer is still being worked on."""


class Refused(Message, frozen=True, tag="Refused"):
    reason: str


# Between schedulers.


class Endpoint(Struct, frozen=True, rename={"channels": "lanes"}):
    """How to reach a worker."""

    address: Address
    channels: dict[ChannelKind, Address]
    slot_bytes: Count


class DescribeRequest(Message, frozen=True, tag="Hello"):
    engine: Name  # new at each start, so that a restart shows


class EngineDescription(Message, frozen=True, tag="Description"):
    connector: str
    protocol: str
    model: str
    dtype: str
    groups: list[CacheGroup]
    shards: list[list[BlockBytes]]
    endpoints: list[Endpoint]


class ClaimRequest(NamedTuple):
    lease_id: Name
    claim: Name
    prompt: Name


class ClaimRelease(NamedTuple):
    lease_id: Name
    claim: Name
    error: str | None  # None says that every byte was pushed


class LeaseUpdate(Message, frozen=True, tag="Update", rename={"claims": "holds"}):
    claims: list[ClaimRequest]  # new claims, and those to keep alive
    releases: list[ClaimRelease]


class Granted(Message, frozen=True, tag="Granted"):
    start: Count  # the issuer has the tokens before


class AlreadyUsed(Message, frozen=True, tag="Spent"):
    """The ticket has served another request."""


class ClaimReplies(Message, frozen=True, tag="Verdicts"):
    items: list[Granted | AlreadyUsed | Refused]  # one for each hold


# Between workers: Carry, Staged, Moved, Done.


class Chunk(NamedTuple):
    """The same bytes of each row of some blocks, as the worker that is asked lays them out."""

    tensor: str
    first: Count
    blocks: Count
    column: Count
    width: Count


class TransferRequest(
    Message, frozen=True, tag="Carry", rename={"lease_id": "ticket", "channel": "lane"}
):
    lease_id: Name
    channel: ChannelKind
    pieces: list[Chunk]  # with none, the test pattern


class Staged(Message, frozen=True, tag="Staged"):
    address: Annotated[int, Meta(ge=0)]


class Moved(Message, frozen=True, tag="Moved"):
    pass


class Done(Message, frozen=True, tag="Done"):
    """To a reader, this says that the slot was not given to another meanwhile."""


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
