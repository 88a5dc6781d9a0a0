"""Batched attention in plain torch, over a paged cache or over packed K and V."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import Batch, PackedBatch
from ascend_overlay.devices.kernels import Attend, AttentionInputs
from ascend_overlay.devices.native.grouping import Grouping
from ascend_overlay.devices.native.quantized import from_int8

# (query [B, H, Q, D], key and value [B, Hk, L, D], additive mask [B, 1, Q, L], scale)
Softmax = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]


def fused_softmax(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Never holds the scores, but needs torch's fused kernel."""
    shape = query.shape
    if shape[2] == 1:  # the heads that share a K become its queries, so K is read once
        query = query.reshape(shape[0], key.shape[1], -1, shape[3])
    attend = functional.scaled_dot_product_attention
    return attend(query, key, value, mask, scale=scale, enable_gqa=True).reshape(shape)


def matmul_softmax(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    grouped = (*key.shape[:2], -1)
    scores = (query * scale).reshape(*grouped, query.shape[3]) @ key.transpose(2, 3)
    weights = (scores.view(*query.shape[:3], -1) + mask).float().softmax(-1).to(value.dtype)
    return (weights.view(*grouped, key.shape[2]) @ value).view(query.shape)


@dataclass(frozen=True)
class NativeAttention:
    grouping: Grouping
    softmax: Softmax

    def __call__(self, batch: Batch) -> Attend:
        groups, packed = self.grouping(batch), isinstance(batch, PackedBatch)

        def attend(inputs: AttentionInputs) -> None:
            sources = (inputs.key, inputs.value) if packed else inputs.cache
            by_head = -1, inputs.query.shape[2]
            for group in groups():
                query = group.queries(inputs.query).transpose(1, 2)
                rows = [group.context(source) for source in sources]
                for place, steps in enumerate(inputs.ranges):
                    rows[place] = from_int8(rows[place], steps, query.dtype)
                key, value = (x.unflatten(2, by_head).transpose(1, 2) for x in rows)
                result = self.softmax(query, key, value, group.mask, inputs.scale)
                group.store(inputs.out, result.transpose(1, 2))

        return attend
