"""Plans which bytes go from which worker to which, for any parallel sizes on the two sides."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.connectors.transport.messages import EngineDescription
from ascend_overlay.kv_cache.block_layout import BlockBytes

Shards = Sequence[Sequence[BlockBytes]]


class ByteRange(NamedTuple):
    """Bytes that are contiguous in each row of a block, on both workers."""

    tensor: str
    ours: int  # the column at which it starts on this worker
    theirs: int
    width: int


def plan(senders: Shards, receivers: Shards) -> dict[tuple[int, int], list[ByteRange]]:
    """Return the byte ranges for each (sender, receiver), in which `ours` is the sender's column.

    Every byte of every receiver comes exactly once. With 4 heads of 8 bytes, from 1 rank to 2,
    receiver 1 gets the 16 bytes at the sender's column 16 into its own column 0.
    """
    holders: dict[str, list[tuple[int, BlockBytes]]] = {}
    for sender, shard in enumerate(senders):
        for tensor in shard:
            holders.setdefault(tensor.name, []).append((sender, tensor))
    routes: dict[tuple[int, int], list[ByteRange]] = {}
    for receiver, shard in enumerate(receivers):
        for tensor in shard:
            for sender, byte_range in _sources(tensor, holders[tensor.name], receiver):
                _append(routes.setdefault((sender, receiver), []), byte_range)
    return routes


def _sources(
    wanted: BlockBytes, holders: list[tuple[int, BlockBytes]], receiver: int
) -> Iterator[tuple[int, ByteRange]]:
    """Yield a sender and a byte range for all the heads of `wanted`."""
    for number, segment in enumerate(wanted.segments):
        head, stop = segment.first, segment.first + segment.held
        while head < stop:
            having = [
                (sender, tensor)
                for sender, tensor in holders
                if 0 <= head - tensor.segments[number].first < tensor.segments[number].held
            ]
            if not having:
                raise TransferError(f"no worker of the prefiller has head {head} of {wanted.layer}")
            sender, tensor = having[receiver % len(having)]  # replicas share the work
            end = min(stop, tensor.segments[number].first + tensor.segments[number].held)
            columns = _column(tensor, number, head), _column(wanted, number, head)
            yield sender, ByteRange(wanted.name, *columns, (end - head) * segment.nbytes)
            head = end


def _column(tensor: BlockBytes, number: int, head: int) -> int:
    before, segment = tensor.segments[:number], tensor.segments[number]
    return sum(each.held * each.nbytes for each in before) + (head - segment.first) * segment.nbytes


def _append(byte_ranges: list[ByteRange], byte_range: ByteRange) -> None:
    """Add a byte range, and merge it with the last one if they are adjacent on both sides."""
    last = byte_ranges[-1] if byte_ranges else None
    if last and (byte_range.tensor, byte_range.ours, byte_range.theirs) == (
        last.tensor,
        last.ours + last.width,
        last.theirs + last.width,
    ):
        byte_ranges[-1] = last._replace(width=last.width + byte_range.width)
    else:
        byte_ranges.append(byte_range)


def without_draft(engine: EngineDescription) -> EngineDescription:
    """Return the description of an engine's target alone."""
    layers = engine.draft.layers if engine.draft else []
    shards = [[tensor for tensor in shard if tensor.layer not in layers] for shard in engine.shards]
    return replace(engine, shards=shards, draft=None)


def check_compatible(ours: EngineDescription, theirs: EngineDescription) -> None:
    """Raise, naming the first difference, unless the two engines' caches are interchangeable."""
    here, there = _facts(ours), _facts(theirs)
    for name in here | there:
        if here.get(name) != there.get(name):
            raise TransferError(
                f"the prefiller and the decoder differ in {name}: {here.get(name, 'none')} here, "
                f"and {there.get(name, 'none')} at the peer. Start both with the same model, "
                "--dtype and --block-size, on the same kind of device"
            )


def _facts(engine: EngineDescription) -> dict[str, object]:
    facts: dict[str, object] = {
        "their connector": engine.connector,
        "their protocol": engine.protocol,
        "their dtype": engine.dtype.removeprefix("torch."),
        "their model, by its digest": engine.model,
    }
    for tensor in (tensor for shard in engine.shards for tensor in shard):
        group = engine.groups[tensor.group]
        facts |= {
            f"the kind of cache of {tensor.layer}": group.kind,
            f"the block size of {tensor.layer}": "any" if group.is_state else group.block_size,
            f"the dtype of {tensor.name}": tensor.dtype,
            f"the layout of {tensor.name}": tensor.order,
            f"the rows, heads and bytes of {tensor.name}": [
                (tensor.rows, segment.total, segment.nbytes) for segment in tensor.segments
            ],
        }
    return facts
