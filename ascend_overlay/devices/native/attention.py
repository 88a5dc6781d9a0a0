"""Computes batched attention in plain torch, over a paged cache or over packed K and V."""

from collections.abc import Callable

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


def fused_softmax(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attend through torch's fused kernel, which never holds the scores."""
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


def softmax_for(device: Device) -> Softmax:
    """Return the way to attend that has a kernel on the device."""
    return fused_softmax if device.has_fused_attention else matmul_softmax


class NativeAttention:
    """Serves any batch, with one call for each group of requests of like size."""

    def __init__(
        self, device: Device, shape: AttentionShape, blocks: BlockKernel = NATIVE_BLOCKS
    ) -> None:
        row_size = shape.num_kv_heads * shape.head_size
        self.grouping = Grouping(device, shape.dtype, row_size, device.max_attention_scores, blocks)
        self.softmax = softmax_for(device)

    def __call__(self, batch: Batch) -> Attend:
        groups = self.grouping(batch)
        packed = isinstance(batch, PackedBatch)

        def attend(inputs: AttentionInputs) -> None:
            sources = (inputs.key, inputs.value) if packed else inputs.cache
            by_head = -1, inputs.query.shape[2]
            for group in groups():
                query = group.queries(inputs.query).transpose(1, 2)
                rows = [group.context(source) for source in sources]
                for place, scales in enumerate(inputs.kv_scales):
                    rows[place] = from_int8(rows[place], scales, query.dtype)
                key, value = (x.unflatten(2, by_head).transpose(1, 2) for x in rows)
                result = self.softmax(query, key, value, group.mask, inputs.scale)
                group.store(inputs.out, result.transpose(1, 2))

        return attend
