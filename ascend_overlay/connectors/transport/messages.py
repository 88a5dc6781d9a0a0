"""All that prefillers and decoders say to each other."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from ascend_overlay.connectors.cache_groups import Group
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.kv_cache.block_layout import BlockBytes

VERSION = 1
MAX_BYTES = 16 * 2**20

Name = Annotated[str, Meta(min_length=1, max_length=128)]
Count = Annotated[int, Meta(ge=0, lt=2**48)]
LaneKind = Literal["host", "device"]


class Message(Struct, tag=True, frozen=True):
    pass


class Alive(Message, frozen=True):
    """The answer is still being worked on."""


class Refused(Message, frozen=True):
    reason: str


# Between schedulers.


class Endpoint(Struct, frozen=True):
    """How to reach a worker."""

    address: Address
    lanes: dict[LaneKind, Address]
    slot_bytes: Count


class Hello(Message, frozen=True):
    engine: Name  # new at each start, so that a restart shows


class Description(Message, frozen=True):
    connector: str
    protocol: str
    model: str
    dtype: str
    groups: list[Group]
    shards: list[list[BlockBytes]]
    endpoints: list[Endpoint]


class Hold(NamedTuple):
    ticket: Name
    claim: Name
    prompt: Name


class Release(NamedTuple):
    ticket: Name
    claim: Name
    error: str | None  # None says that every byte was pushed


class Update(Message, frozen=True):
    holds: list[Hold]  # new claims, and those to keep alive
    releases: list[Release]


class Granted(Message, frozen=True):
    start: Count  # the issuer has the tokens before


class Spent(Message, frozen=True):
    """The ticket has served another request."""


class Verdicts(Message, frozen=True):
    items: list[Granted | Spent | Refused]  # one for each hold


# Between workers: Carry, Staged, Moved, Done.


class Piece(NamedTuple):
    """The same bytes of each row of some blocks, as the worker that is asked lays them out."""

    tensor: str
    first: Count
    blocks: Count
    column: Count
    width: Count


class Carry(Message, frozen=True):
    ticket: Name
    lane: LaneKind
    pieces: list[Piece]  # with none, the test pattern


class Staged(Message, frozen=True):
    address: Annotated[int, Meta(ge=0)]


class Moved(Message, frozen=True):
    pass


class Done(Message, frozen=True):
    """To a reader, this says that the slot was not given to another meanwhile."""


AnyMessage = (
    Alive | Refused | Hello | Description | Update | Verdicts | Carry | Staged | Moved | Done
)
