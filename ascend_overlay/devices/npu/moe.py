"""Computes a mixture of experts by torch_npu's grouped matmul."""

from collections.abc import Callable
from functools import partial

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.native.moe import apply_experts
from ascend_overlay.devices.npu.layers import SWIGLU_ALIGNMENT, npu_swiglu
from ascend_overlay.devices.op import Candidate
from ascend_overlay.devices.ops.activation import native_swiglu
from ascend_overlay.devices.ops.moe import ExpertKernel
from ascend_overlay.devices.overflow import current_check
from ascend_overlay.devices.shapes import MoEShape

CUMULATIVE, COUNTS = 0, 1  # for group_list_type and expert_tokens_num_type alike
_ONE_TENSOR, _SPLIT_BY_ROWS = 2, 0  # split_item and group_type


def expert_candidates(
    shape: MoEShape, to_format: Callable[[Tensor], Tensor], counting: int
) -> list[Candidate[ExpertKernel]]:
    """Return the kernels of a chip whose routing operator counts rows as `counting` says."""

    def prepack(weight: Tensor) -> Tensor:
        return to_format(weight.mT.contiguous())

    def restore(weight: Tensor) -> Tensor:
        return weight.mT

    routed = ExpertKernel(prepack, partial(_route_and_apply, shape, counting), restore)
    by_sorting = routed._replace(apply=partial(apply_experts, grouped_matmul, native_swiglu))
    return [
        Candidate("npu_grouped_matmul", routed),
        Candidate("npu_grouped_matmul (sorted by torch)", by_sorting),
    ]


def grouped_matmul(
    rows: Tensor, weight: Tensor, groups: Tensor, counting: int = CUMULATIVE, **int8: object
) -> Tensor:
    """Multiply each expert's rows by its matrix. `int8` holds the operator's scales, if any."""
    return torch_npu.npu_grouped_matmul(
        [rows],
        [weight],
        group_list=groups,
        split_item=_ONE_TENSOR,
        group_type=_SPLIT_BY_ROWS,
        group_list_type=counting,
        **int8,
    )[0]


def _route_and_apply(
    shape: MoEShape,
    counting: int,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
) -> Tensor:
    rows, places, groups, _ = torch_npu.npu_moe_init_routing_v2(
        x,
        topk_ids,
        active_num=topk_ids.numel(),
        expert_num=len(down) + shape.use_ep,
        expert_tokens_num_type=counting,
        expert_tokens_num_flag=True,
        active_expert_range=[0, len(down)],
    )
    matmul = partial(grouped_matmul, groups=groups.long(), counting=counting)
    swiglu = native_swiglu if 2 * shape.intermediate_size % SWIGLU_ALIGNMENT else npu_swiglu
    rows = matmul(swiglu(matmul(rows, gate_up)), down)
    if not shape.use_ep:
        if check := current_check():  # before the routing weights scale an overflow down
            check.add(rows.index_select(0, places).view(len(x), -1))
        return torch_npu.npu_moe_token_unpermute(rows, places, probs=topk_weights.to(x.dtype))
    # Another worker's expert has place -1. It takes a row of the same token, with a weight of 0:
    # any other row may hold a NaN, from never being written or from another request.
    places = places.view(topk_ids.shape)
    is_remote = places < 0
    local_place = places.amax(1, keepdim=True)
    places = torch.where(is_remote, local_place.clamp(min=0), places).flatten()
    topk_weights = topk_weights.masked_fill(is_remote, 0).to(x.dtype)
    out = torch_npu.npu_moe_token_unpermute(rows, places, probs=topk_weights)
    return out.masked_fill_(local_place < 0, 0)
