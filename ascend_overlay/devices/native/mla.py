"""MLA over its compressed cache in plain torch, and the indexer that makes it sparse."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.kernels import AttendMLA, MLAInputs, Select
from ascend_overlay.devices.native.attention import Softmax
from ascend_overlay.devices.native.grouping import Grouping
from ascend_overlay.devices.native.quantized import from_int8


@dataclass(frozen=True)
class NativeMLA:
    """A selection only masks: the work is that of dense attention."""

    grouping: Grouping
    softmax: Softmax

    def __call__(self, batch: Batch) -> AttendMLA:
        groups = self.grouping(batch)

        def attend(inputs: MLAInputs) -> Tensor:
            queries = torch.cat((inputs.query, inputs.query_rope), -1)
            out = inputs.query.new_empty(inputs.query.shape)
            for group in groups():
                latent, rotated = map(group.context, inputs.cache)
                if inputs.latent_range:
                    latent = from_int8(latent, inputs.latent_range, rotated.dtype)
                key = torch.cat((latent, rotated), -1)[:, None]
                mask = group.mask
                if inputs.selected is not None:
                    mask = _only(group.queries(inputs.selected), mask)
                # The whole key stands in for the value, as torch's fused kernel wants one size.
                query = group.queries(queries).transpose(1, 2)
                result = self.softmax(query, key, key, mask, inputs.scale)
                group.store(out, result.transpose(1, 2)[..., : out.shape[2]])
            return out

        return attend


def _only(selected: Tensor, like: Tensor) -> Tensor:
    # A spare first column takes the -1s.
    mask = like.new_full((*like.shape[:3], like.shape[3] + 1), -torch.inf)
    return mask.scatter_(3, (selected + 1).long()[:, None], 0)[..., 1:]


@dataclass(frozen=True)
class NativeIndexer:
    grouping: Grouping
    top_k: int

    def __call__(self, batch: Batch) -> Select:
        groups = self.grouping(batch)

        def select(query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
            out = query.new_empty((len(query), self.top_k), dtype=torch.int32)
            for group in groups():
                queries = group.queries(query).float()
                by_head = (queries.flatten(1, 2) @ group.context(keys).float().mT).relu_()
                shares = group.queries(weights).float().unsqueeze(2)
                scores = (shares @ by_head.unflatten(1, queries.shape[1:3])).squeeze(2)
                hidden = group.mask[:, 0] < 0
                count = min(self.top_k, scores.shape[2])
                best, positions = scores.masked_fill_(hidden, -torch.inf).topk(count)
                positions = positions.int().masked_fill_(best == -torch.inf, -1)
                group.store(out, functional.pad(positions, (0, self.top_k - count), value=-1))
            return out

        return select
