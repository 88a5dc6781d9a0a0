"""The pool's keys and objects. A change needs a new VERSION: see docs/internals/pool-format.md."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ascend_overlay.connectors.cache_groups import CacheGroup
from ascend_overlay.connectors.draft_cache import DraftCache
from ascend_overlay.kv_cache.block_layout import BlockBytes, in_model_order
from ascend_overlay.math_utils import round_up

VERSION = 1
_WORD = 8


class Section(NamedTuple):
    """One layer's part of an object: its tensors, each padded to whole words, and a check word."""

    layer: str
    start: int
    stop: int
    tensors: tuple[tuple[int, BlockBytes], ...]  # each with its start


class ObjectFormat(NamedTuple):
    """The layout of one worker's part of a block, in all layers with the same kind of cache.

    It does not follow vLLM's groups, which differ with its release and with --max-model-len.
    """

    group: CacheGroup
    prefix: str  # of its keys
    sections: tuple[Section, ...]
    is_draft: bool = False  # its hashes also cover the tokens that the draft looks ahead to

    @property
    def nbytes(self) -> int:
        return self.sections[-1].stop

    def key(self, block_hash: str) -> str:
        return f"{self.prefix}:{block_hash}"


def formats_of(
    model: str,
    dtype: str,
    groups: Sequence[CacheGroup],
    shard: Sequence[BlockBytes],
    draft: DraftCache | None = None,
) -> list[ObjectFormat]:
    """Return one format for each kind of cache that a worker's `shard` holds.

    A draft's layers have objects of their own, so the target's are those of any other server.
    """
    if draft:
        target = [each for each in shard if each.layer not in draft.layers]
        own = [each for each in shard if each.layer in draft.layers]
        drafts = formats_of(f"{model}+{draft.model}", dtype, groups, own)
        return formats_of(model, dtype, groups, target) + [
            x._replace(is_draft=True) for x in drafts
        ]
    formats = []
    for group in dict.fromkeys(groups):
        if tensors := in_model_order(each for each in shard if groups[each.group] == group):
            layout = [dtype, [_hashed_layout(each) for each in tensors]]
            text = json.dumps(layout, separators=(",", ":"))
            digest = hashlib.sha256(text.encode()).hexdigest()[:16]
            prefix = f"ascend-overlay:{VERSION}:{model}:{digest}:{group.kind}:{group.block_size}"
            formats.append(ObjectFormat(group, prefix, tuple(_sections(tensors))))
    return formats


def _hashed_layout(tensor: BlockBytes) -> list[object]:
    """Return the fields of `tensor` that keys hash. Format 1 fixes them and their order."""
    segments = [[each.total, each.first, each.held, each.nbytes] for each in tensor.segments]
    return [tensor.layer, tensor.part, tensor.dtype, tensor.order, tensor.rows, segments]


def _sections(tensors: list[BlockBytes]) -> Iterator[Section]:
    end = 0
    for layer, own in groupby(tensors, lambda tensor: tensor.layer):
        start, placed = end, []
        for tensor in own:
            placed.append((end, tensor))
            end += round_up(tensor.nbytes, _WORD)
        end += _WORD
        yield Section(layer, start, end, tuple(placed))


def write_checksums(rows: np.ndarray, keys: Sequence[str], sections: Sequence[Section]) -> None:
    """Write each section's check word. Each row holds those sections of one key's object."""
    for words, check in _checks(rows, keys, sections):
        words[:, -1] = check


def is_intact(rows: np.ndarray, keys: Sequence[str], sections: Sequence[Section]) -> bool:
    """Return whether every check word is right.

    Mooncake publishes half-written objects, and lets a failed write land in another's place.
    """
    return all(
        np.array_equal(words[:, -1], check) for words, check in _checks(rows, keys, sections)
    )


def _checks(
    rows: np.ndarray, keys: Sequence[str], sections: Sequence[Section]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    seeds = np.frombuffer(
        b"".join(hashlib.sha256(k.encode()).digest()[:_WORD] for k in keys), "<u8"
    )
    first = sections[0].start
    for section in sections:
        words = rows[:, section.start - first : section.stop - first].view("<u8")
        yield words, words[:, :-1].sum(1, np.uint64) + seeds + np.uint64(section.start)


_EFFICIENT_BYTES = 256 * 2**10


def divide_into_layer_chunks(formats: Sequence[ObjectFormat]) -> list[frozenset[str]]:
    """Group the layers that move together, as Mooncake is slow with small pieces.

    The first chunk is one layer, so that computing starts soon. Each next one is twice as large, up
    to _EFFICIENT_BYTES. A draft's layers run last, whatever their names, and are the last chunk.
    """
    drafts = frozenset(x.layer for each in formats if each.is_draft for x in each.sections)
    sections = [section for each in formats if not each.is_draft for section in each.sections]
    sizes = Counter({section.layer: section.stop - section.start for section in sections})
    layer_chunks: list[frozenset[str]] = []
    layer_chunk, size, wanted = [], 0, 0
    for tensor in in_model_order(section.tensors[0][1] for section in sections):
        layer_chunk.append(tensor.layer)
        size += sizes[tensor.layer]
        if size >= wanted:
            layer_chunks.append(frozenset(layer_chunk))
            layer_chunk, size, wanted = [], 0, min(2 * size, _EFFICIENT_BYTES)
    return [each for each in (*layer_chunks, frozenset(layer_chunk), drafts) if each]
