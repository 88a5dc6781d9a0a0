"""Every byte goes where it belongs, for any heads, ranks and layout."""

import itertools

import msgspec
import numpy as np
import pytest
import torch

from ascend_overlay.connectors.cache_groups import CacheGroup
from ascend_overlay.connectors.disagg.leases import encode_routes
from ascend_overlay.connectors.disagg.payload import BlockPayload
from ascend_overlay.connectors.disagg.reshard import check_compatible
from ascend_overlay.connectors.disagg.transfer_client import ChunkQueue, PeerRoute
from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.connectors.jobs import TransferJob, TransferSpec
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import Chunk, Endpoint, EngineDescription
from tests.support.tagged_caches import Whole, empty_worker, held_by, truth

BLOCKS, POSITIONS, ROOM = 8, 3, 500
SIZES = (1, 2, 4, 8)


def _model(heads):
    return [
        *(Whole("layers.0.by_token", part, 4, [(heads, 6)]) for part in (0, 1)),
        *(Whole("layers.1.tiled", part, 1, [(heads, 10 + part)]) for part in (0, 1)),
        *(Whole("layers.2.latent", part, 4, [(1, size)]) for part, size in enumerate((9, 2, 5))),
        Whole("layers.3.recurrent", 0, 3, [(heads, 4), (heads, 4), (8, 2)]),
        Whole("layers.3.recurrent", 1, 1, [(8, 12)]),
    ]


def _description(shards):
    endpoints = [Endpoint(Address("", number), {}, ROOM) for number in range(len(shards))]
    return EngineDescription(
        "pull", "tcp", "model", "half", [CacheGroup(16, None, False)], shards, endpoints
    )


class _Engine:
    def __init__(self, device, model, ranks, stages, random):
        self.ids = random.permutation(BLOCKS)[:POSITIONS].tolist()
        self.ranks = ranks
        self.shards = [
            [each.share(rank, ranks) for each in model if int(each.layer[7]) * stages // 4 == stage]
            for stage in range(stages)
            for rank in range(ranks)
        ]
        self.workers = [empty_worker(device, shard, BLOCKS) for shard in self.shards]
        self.jobs = [
            TransferJob(TransferSpec(0, (dict(enumerate(self.ids)),), None)) for _ in self.shards
        ]

    def tensors(self, values):
        """Each with what it should hold."""
        for worker, shard in enumerate(self.shards):
            for each in shard:
                expected = np.zeros((BLOCKS, each.rows, each.width), np.uint8)
                expected[self.ids] = held_by(each, values, worker % self.ranks, self.ranks)
                yield self.workers[worker][0][each.layer][each.part].numpy(), expected

    def by_name(self, worker):
        return {each.name: each for each in self.shards[worker]}

    def payload(self, worker, pieces):
        return BlockPayload(
            self.workers[worker][1], self.by_name(worker), self.jobs[worker], pieces
        )


@pytest.mark.parametrize("pushes", [False, True], ids=["pull", "push"])
@pytest.mark.parametrize("heads", SIZES)
def test_every_byte_arrives_once_and_no_other_is_touched(cpu, heads, pushes):
    random, model = np.random.default_rng(heads), _model(heads)
    values = truth(model, POSITIONS, heads)
    for sizes in itertools.product(SIZES, (1, 2), SIZES, (1, 2)):
        prefiller, decoder = (_Engine(cpu, model, *own, random) for own in (sizes[:2], sizes[2:]))
        for tensor, expected in prefiller.tensors(values):
            tensor[...] = expected
        caller, peer = (prefiller, decoder) if pushes else (decoder, prefiller)
        ours, theirs = _description(caller.shards), _description(peer.shards)
        check_compatible(ours, theirs)
        for worker, encoded in enumerate(encode_routes(ours, theirs, pushes)):
            routes = msgspec.msgpack.decode(encoded, type=list[PeerRoute])
            chunks = ChunkQueue(caller.jobs[worker], "", routes, caller.by_name(worker))
            for route in chunks.release():
                more = True
                while more:
                    own, other, more = chunks.take(route, ROOM)
                    ends = (
                        caller.payload(worker, own),
                        peer.payload(routes[route].peer.address.port, other),
                    )
                    slot = torch.zeros(ROOM, dtype=torch.uint8)
                    ends[not pushes].pack(slot)
                    ends[pushes].unpack(slot)
                    chunks.count_done(own)
            assert chunks.job.is_finished
        for tensor, expected in decoder.tensors(values):
            assert np.array_equal(tensor, expected), sizes
        for job, shard in zip(decoder.jobs, decoder.shards, strict=True):
            assert job.nbytes == POSITIONS * sum(each.nbytes for each in shard), sizes


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"dtype": "bfloat16"}, "their dtype: half here, and bfloat16 at the peer"),
        ({"model": "other"}, "their model"),
        ({"connector": "push"}, "their connector"),
        ({"groups": [CacheGroup(32, None, False)]}, "the block size of layers.0.by_token: 16 here"),
        ({"groups": [CacheGroup(16, 39, False)]}, "kind of cache .*: full here, and window40"),
        ({"order": "NZ tiles"}, "the layout of layers.0.by_token/0: rows here, and NZ tiles"),
        ({"layer": "other"}, "layers.0.by_token: full here, and none"),
    ],
)
def test_a_difference_is_named(change, named):
    tensor = _model(2)[0].share(0, 1)
    if change.keys() & {"order", "layer"}:
        change = {"shards": [[tensor._replace(**change)]]}
    ours = _description([[tensor]])
    with pytest.raises(TransferError, match=named):
        check_compatible(ours, msgspec.structs.replace(ours, **change))


@pytest.mark.parametrize(
    "change",
    [{"tensor": "x"}, {"first": 2}, {"blocks": 2**40}, {"blocks": 0}, {"column": 1}, {"width": 0}],
    ids=str,
)
def test_a_peer_cannot_reach_beyond_the_lent_blocks(cpu, change):
    engine = _Engine(cpu, _model(2), 1, 1, np.random.default_rng(0))
    piece = Chunk("layers.0.by_token/0", 0, 2, 0, 12)
    assert engine.payload(0, [piece]).nbytes == 96
    with pytest.raises(TransferError):
        engine.payload(0, [piece._replace(**change)])
