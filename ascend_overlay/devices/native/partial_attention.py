"""Attends in plain torch over rows that are both key and value, and which all heads share.

DeepSeek-V4's softmax spans two caches and a sink. So each cache gives a partial result, and `merge`
weighs those by their log-sum-exps.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.native.grouping import Grouping
from ascend_overlay.devices.shapes import AttentionShape

_MAX_SCORES = 2**24  # over all heads, in one call
_MAX_GATHERED = 2**17  # rows at a time


class Partial(NamedTuple):
    """Holds attention over some of the rows that each token sees."""

    out: Tensor  # [T, H, D]
    lse: Tensor  # [T, H], in float32

    def without(self, tokens: Tensor) -> "Partial":
        """Give no weight to the tokens of a mask, whatever they have read. It works in place."""
        self.out.masked_fill_(tokens[:, None, None], 0)
        self.lse.masked_fill_(tokens[:, None], -torch.inf)
        return self


class Seen(NamedTuple):
    """Says which rows of a cache each token sees.

    A hidden entry repeats a slot that is seen, as a stale NaN would spoil the sum even if masked.
    """

    slots: Tensor  # [T, K], int64
    hidden: Tensor  # [T, K]

    def read(self, blocks: Tensor) -> Tensor:
        """Return [T, K, D]."""
        rows = blocks.flatten(0, -2).index_select(0, self.slots.flatten())
        return rows.unflatten(0, self.slots.shape)


AttendPartly = Callable[[Tensor, Tensor], Partial]  # (query [T, H, D], a cache's blocks)
PartialKernel = Callable[[Batch], AttendPartly]


def attend_to_contexts(device: Device, shape: AttentionShape, batch: Batch) -> AttendPartly:
    """Serve any batch. The tokens of a request share one copy of its rows."""
    groups = Grouping(device, shape.dtype, shape.head_size, _MAX_SCORES // shape.num_heads)(batch)

    def attend(query: Tensor, blocks: Tensor) -> Partial:
        out, lse = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        for group in groups():
            mask = group.mask.transpose(1, 2)
            part = _attend(group.queries(query), group.context(blocks), mask)
            group.store(out, part.out)
            group.store(lse, part.lse)
        return Partial(out, lse)

    return attend


def attend_to_seen(seen: Seen, query: Tensor, blocks: Tensor) -> Partial:
    """Gather each token's own rows. No size depends on a context, so a graph can hold it."""
    count = max(_MAX_GATHERED // seen.slots.shape[1], 1)
    parts = []
    for some, slots, hidden in zip(*(x.split(count) for x in (query, *seen)), strict=True):
        mask = torch.where(hidden, -torch.inf, 0.0)[:, None, None]
        parts.append(_attend(some[:, None], Seen(slots, hidden).read(blocks), mask))
    out, lse = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    return Partial(out[:, 0], lse[:, 0])


def merge(parts: Sequence[Partial], sinks: Tensor) -> Tensor:
    """Return one softmax's result. A head's sink is one more score, which has no value."""
    first, *others = parts
    sums = torch.stack([*(part.lse for part in parts), sinks.expand_as(first.lse)], -1)
    shares = sums.softmax(-1).to(first.out.dtype).split(1, -1)
    out = first.out.mul_(shares[0])
    for part, share in zip(others, shares[1:-1], strict=True):
        out.addcmul_(part.out, share)
    return out


def _attend(query: Tensor, rows: Tensor, mask: Tensor) -> Partial:
    """Take [B, Q, H, D] and [B, K, D], with an additive mask of [B, Q, 1, K]."""
    by_token = query.shape[1:3]
    scores = (query.flatten(1, 2) @ rows.mT).unflatten(1, by_token)
    scores = torch.add(mask.float(), scores, alpha=query.shape[3] ** -0.5)
    lse = scores.logsumexp(-1, keepdim=True)
    weights = scores.sub_(lse).exp_().to(rows.dtype)
    return Partial((weights.flatten(1, 2) @ rows).unflatten(1, by_token), lse[..., 0])
