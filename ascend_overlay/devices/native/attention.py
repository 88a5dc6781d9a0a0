"""Computes batched attention in plain torch, over a paged cache or over packed K and V."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import Batch, PackedBatch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Attend, AttentionInputs, BlockKernel
from ascend_overlay.devices.native.blocks import NATIVE_BLOCKS
from ascend_overlay.devices.native.grouping import Grouping
from ascend_overlay.devices.native.quantized import from_int8
from ascend_overlay.devices.shapes import AttentionShape

# (query [B, H, Q, D], key and value [B, Hk, L, D], additive mask [B, 1, Q, L], scale)
Softmax = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]

_MAX_HELD_SCORES = 2**21  # of one head, where they are written out


def fused_softmax(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attend through torch's fused kernel, which never holds the scores."""
    shape = query.shape
    if shape[2] == 1:  # the heads that share a K become its queries, so K is read once
        query = query.reshape(shape[0], key.shape[1], -1, shape[3])
    attend = functional.scaled_dot_product_attention
    return attend(query, key, value, mask, scale=scale, enable_gqa=True).reshape(shape)


def matmul_softmax(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend with every score written out, which a soft cap and sinks need."""
    grouped = (*key.shape[:2], -1)
    scores = (query * scale).reshape(*grouped, query.shape[3]) @ key.transpose(2, 3)
    scores = scores.view(*query.shape[:3], -1)
    if soft_cap:
        scores = scores.float().div_(soft_cap).tanh_().mul_(soft_cap)
    scores = (scores + mask).float()
    if sinks is not None:
        scores = torch.cat((scores, sinks.float().view(-1, 1, 1).expand_as(scores[..., :1])), -1)
    weights = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    return (weights.reshape(*grouped, key.shape[2]) @ value).view(query.shape)


def softmax_for(device: Device) -> Softmax:
    """Return the way to attend that has a kernel on the device."""
    return fused_softmax if device.has_fused_attention else matmul_softmax


class NativeAttention:
    """Serves any batch, with one call for each group of requests of like size."""

    def __init__(
        self, device: Device, shape: AttentionShape, blocks: BlockKernel = NATIVE_BLOCKS
    ) -> None:
        row_size = shape.num_kv_heads * shape.head_size
        max_scores = device.max_attention_scores
        if not shape.has_plain_softmax:
            max_scores = min(max_scores, _MAX_HELD_SCORES)
        self.shape = shape
        self.grouping = Grouping(device, shape.dtype, row_size, max_scores, blocks)
        self.softmax = softmax_for(device)

    def __call__(self, batch: Batch) -> Attend:
        groups = self.grouping(batch)
        packed = isinstance(batch, PackedBatch)

        def attend(inputs: AttentionInputs) -> None:
            sources = (inputs.key, inputs.value) if packed else inputs.cache
            by_head = -1, inputs.query.shape[2]
            softmax = self.softmax
            if not self.shape.has_plain_softmax:
                softmax = partial(matmul_softmax, soft_cap=self.shape.soft_cap, sinks=inputs.sinks)
            for group in groups():
                query = group.queries(inputs.query).transpose(1, 2)
                rows = [group.context(source) for source in sources]
                for place, scales in enumerate(inputs.kv_scales):
                    rows[place] = from_int8(rows[place], scales, query.dtype)
                key, value = (x.unflatten(2, by_head).transpose(1, 2) for x in rows)
                result = softmax(query, key, value, group.mask, inputs.scale)
                group.store(inputs.out, result.transpose(1, 2))

        return attend
