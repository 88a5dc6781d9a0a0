"""A mixture of experts by grouped matmul."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.kernels import Candidate, ExpertKernel
from ascend_overlay.devices.native.layers import swiglu as plain_swiglu
from ascend_overlay.devices.native.moe import apply_experts
from ascend_overlay.devices.npu.layers import swiglu
from ascend_overlay.devices.overflow import current_check
from ascend_overlay.devices.shapes import ExpertShape

_CUMULATIVE, _COUNTS = 0, 1  # for group_list_type and expert_tokens_num_type alike
_ONE_TENSOR, _SPLIT_BY_ROWS = 2, 0  # split_item and group_type


def expert_candidates(
    shape: ExpertShape, prepack: Callable[[Tensor], Tensor], cumulative: bool
) -> list[Candidate]:
    """`cumulative` says how the chip's routing operator counts."""

    def prepare(weight: Tensor) -> Tensor:
        return prepack(weight.mT.contiguous())

    def restore(weight: Tensor) -> Tensor:
        return weight.mT

    routed = partial(_route_and_apply, _CUMULATIVE if cumulative else _COUNTS, shape.use_ep)
    by_sorting = partial(apply_experts, grouped_matmul, plain_swiglu)
    return [
        Candidate("npu_grouped_matmul", ExpertKernel(prepare, routed, restore)),
        Candidate(
            "npu_grouped_matmul (sorted by torch)", ExpertKernel(prepare, by_sorting, restore)
        ),
    ]


def grouped_matmul(
    rows: Tensor, weight: Tensor, groups: Tensor, counting: int = _CUMULATIVE, **int8: Any
) -> Tensor:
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
    counting: int,
    use_ep: bool,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_weights: Tensor,
    experts: Tensor,
) -> Tensor:
    rows, places, groups, _ = torch_npu.npu_moe_init_routing_v2(
        x,
        experts,
        active_num=experts.numel(),
        expert_num=len(down) + use_ep,
        expert_tokens_num_type=counting,
        expert_tokens_num_flag=True,
        active_expert_range=[0, len(down)],
    )
    matmul = partial(grouped_matmul, groups=groups.long(), counting=counting)
    rows = matmul(swiglu(matmul(rows, gate_up)), down)
    if not use_ep:
        if check := current_check():  # before the routing weights scale an overflow down
            check.add(rows.index_select(0, places).view(len(x), -1))
        return torch_npu.npu_moe_token_unpermute(rows, places, probs=topk_weights.to(x.dtype))
    # Another worker's expert has place -1. It borrows a row of the same token, with no share: any
    # other row may hold a NaN, from never being written or from another request.
    places = places.view(experts.shape)
    elsewhere, borrowed = places < 0, places.amax(1, keepdim=True)
    places = torch.where(elsewhere, borrowed.clamp(min=0), places).flatten()
    topk_weights = topk_weights.masked_fill(elsewhere, 0).to(x.dtype)
    out = torch_npu.npu_moe_token_unpermute(rows, places, probs=topk_weights)
    return out.masked_fill_(borrowed < 0, 0)
