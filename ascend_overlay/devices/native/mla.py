"""Computes MLA over its compressed cache in plain torch, and the indexer that makes it sparse."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.mla import AttendMLA, MLAInputs, Prefill, Select, UpProjections
from ascend_overlay.devices.mla_cache import Slots
from ascend_overlay.devices.native.attention import softmax_for
from ascend_overlay.devices.native.grouping import Grouping
from ascend_overlay.devices.native.mla_preprocess import by_head
from ascend_overlay.devices.native.quantized import from_int8
from ascend_overlay.devices.shapes import IndexerShape, MLAShape

_MAX_SCORES = 2**22  # of one head in one call
_MAX_INDEXER_SCORES = 2**25  # over all heads
_MAX_GATHERED = 2**17  # selected rows at a time


class _CacheGrouping(Grouping):
    def reader(self, slots: np.ndarray, block_size: int) -> Callable[[Tensor], Tensor]:
        return Slots(self.device.upload(slots, torch.int64), block_size).read


class NativeMLA:
    """Serves any batch. A selection only masks, so the work is that of dense attention."""

    def __init__(self, device: Device, shape: MLAShape) -> None:
        max_scores = min(device.max_attention_scores, _MAX_SCORES)
        row_size = shape.rank + shape.rope_size
        self.grouping = _CacheGrouping(device, shape.dtype, row_size, max_scores)
        self.softmax = softmax_for(device)

    def __call__(self, batch: Batch) -> AttendMLA:
        groups = self.grouping(batch)

        def attend(inputs: MLAInputs) -> Tensor:
            queries = torch.cat((inputs.query, inputs.query_rope), -1)
            out = inputs.query.new_empty(inputs.query.shape)
            for group in groups():
                latent, rotated = map(group.context, inputs.cache)
                if inputs.latent_scale:
                    latent = from_int8(latent, inputs.latent_scale, rotated.dtype)
                key = torch.cat((latent, rotated), -1)[:, None]
                mask = group.mask
                if inputs.selected is not None:
                    mask = _mask_of_selected(group.queries(inputs.selected), mask)
                # The whole key stands in for the value, as torch's fused kernel wants one size.
                query = group.queries(queries).transpose(1, 2)
                result = self.softmax(query, key, key, mask, inputs.scale)
                group.store(out, result.transpose(1, 2)[..., : out.shape[2]])
            return out

        return attend

    def prefill(self, batch: Batch, piece_len: int) -> Prefill:
        """Serve as a PrefillKernel. It absorbs the query, so expands nothing."""
        attend = self(batch)

        def prefill(inputs: MLAInputs, up: UpProjections) -> Tensor:
            return by_head(attend(inputs._replace(query=by_head(inputs.query, up.key))), up.value)

        return prefill


def attend_to_selection(device: Device, batch: Batch) -> AttendMLA:
    """Serve sparse decodes over int8 latents, by gathering the rows that each has selected.

    No size depends on a context, so a graph can hold it. The latents' scale goes into the query and
    the result. Their offset adds the same to each of a head's scores, so only the result needs it.
    """
    tables, size = device.block_table_of(batch), batch.block_size

    def attend_some(inputs: MLAInputs, tokens: slice) -> Tensor:
        assert inputs.selected is not None
        assert inputs.latent_scale is not None
        (scale, offset), dtype = inputs.latent_scale, inputs.query.dtype
        selected = inputs.selected[tokens]
        unused = selected < 0
        # The first is read in their place, as a stale NaN would spoil the sum even if masked.
        positions = torch.where(unused, selected[:, :1], selected)
        slots = tables[tokens].gather(1, (positions // size).long()) * size + positions % size
        read = Slots(slots.flatten().long(), size).read
        latent, rotated = (read(x).to(dtype).unflatten(0, slots.shape) for x in inputs.cache)
        query = (inputs.query[tokens] * (scale * inputs.scale)).to(dtype)
        scores = (query @ latent.mT).float()
        scores.add_(inputs.query_rope[tokens] @ rotated.mT, alpha=inputs.scale)
        weights = scores.masked_fill_(unused[:, None], -torch.inf).softmax(-1).to(dtype)
        return (weights @ latent - offset).mul_(scale).to(dtype)

    def attend(inputs: MLAInputs) -> Tensor:
        assert inputs.selected is not None
        count = max(_MAX_GATHERED // inputs.selected.shape[1], 1)
        parts = [attend_some(inputs, slice(x, x + count)) for x in range(0, len(tables), count)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    return attend


def _mask_of_selected(selected: Tensor, like: Tensor) -> Tensor:
    # A spare first column takes the -1s.
    mask = like.new_full((*like.shape[:3], like.shape[3] + 1), -torch.inf)
    return mask.scatter_(3, (selected + 1).long()[:, None], 0)[..., 1:]


class NativeIndexer:
    """Selects, for each token of any batch, the positions that score highest."""

    def __init__(self, device: Device, shape: IndexerShape) -> None:
        max_scores = _MAX_INDEXER_SCORES // shape.num_heads
        self.grouping = Grouping(device, shape.dtype, shape.head_size, max_scores)
        self.top_k = shape.top_k

    def __call__(self, batch: Batch) -> Select:
        groups = self.grouping(batch)

        def select(query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
            out = query.new_empty((len(query), self.top_k), dtype=torch.int32)
            for group in groups():
                queries = group.queries(query).float()
                by_head = (queries.flatten(1, 2) @ group.context(keys).float().mT).relu_()
                head_weights = group.queries(weights).float().unsqueeze(2)
                scores = (head_weights @ by_head.unflatten(1, queries.shape[1:3])).squeeze(2)
                hidden = group.mask[:, 0] < 0
                count = min(self.top_k, scores.shape[2])
                best, positions = scores.masked_fill_(hidden, -torch.inf).topk(count)
                positions = positions.int().masked_fill_(best == -torch.inf, -1)
                group.store(out, functional.pad(positions, (0, self.top_k - count), value=-1))
            return out

        return select
