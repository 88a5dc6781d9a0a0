"""Computes MLA over its compressed cache in plain torch, and the indexer that makes it sparse."""

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import AttendMLA, MLAInputs, Select
from ascend_overlay.devices.native.attention import softmax_for
from ascend_overlay.devices.native.grouping import Grouping
from ascend_overlay.devices.native.quantized import from_int8
from ascend_overlay.devices.shapes import IndexerShape, MLAShape

_MAX_SCORES = 2**22  # of one head in one call
_MAX_INDEXER_SCORES = 2**25  # over all heads


class NativeMLA:
    """Serves any batch. A selection only masks, so the work is that of dense attention."""

    def __init__(self, device: Device, shape: MLAShape) -> None:
        max_scores = min(device.max_attention_scores, _MAX_SCORES)
        self.grouping = Grouping(device, shape.dtype, shape.rank + shape.rope_size, max_scores)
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
