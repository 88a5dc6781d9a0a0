"""Offers the 310P's kernels for routers and experts, whose weights it holds in NZ."""

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Pair, QuantWeight
from ascend_overlay.devices.native.moe import Groups, Permute, route
from ascend_overlay.devices.native.quantized import Rows, in_floats, to_int8_by_expert
from ascend_overlay.devices.npu import moe
from ascend_overlay.devices.npu.base import TILE, to_nz
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.moe import BIASED_EXPERTS, EXPERTS, PERMUTE, ExpertKernel
from ascend_overlay.devices.ops.moe_router import ROUTER, RouterKernel, RouterShape
from ascend_overlay.devices.ops.quantized_experts import (
    DYNAMIC_EXPERTS,
    STATIC_EXPERTS,
    GroupedQuantKernel,
    GroupedShape,
)
from ascend_overlay.devices.shapes import MoEShape

CANDIDATES = CandidateTable()
Grouped = list[Candidate[GroupedQuantKernel]]

_MAX_ROUTED_TOKENS = 1024  # the most that vllm-ascend gives the router's operator at once


@CANDIDATES.offer(ROUTER)
def _router(device: Device, shape: RouterShape) -> list[Candidate[RouterKernel]]:
    def kernel(logits: Tensor, bias: Tensor | None) -> Pair:
        if logits.dtype != torch.float16 or len(logits) > _MAX_ROUTED_TOKENS:
            return route(logits, shape.routing, bias)
        return moe.softmax_router(shape.routing, logits)

    is_usable = moe.suits_softmax_router(shape)
    return [Candidate(moe.SOFTMAX_ROUTER, kernel, documented=False)] if is_usable else []


@CANDIDATES.offer(PERMUTE)
def _permute(device: Device, shape: MoEShape) -> list[Candidate[Permute]]:
    is_usable = shape.hidden_size % TILE == 0 and not shape.use_ep
    return [moe.permuter(shape, cumulative=True)] if is_usable else []


@CANDIDATES.offer(EXPERTS, BIASED_EXPERTS)
def _experts(device: Device, shape: MoEShape) -> list[Candidate[ExpertKernel]]:
    is_aligned = shape.hidden_size % TILE == shape.intermediate_size % TILE == 0
    if not is_aligned or shape.num_experts > moe.MAX_GROUPS or shape.use_ep:
        return []
    return moe.expert_candidates(device, shape, to_nz, moe.permuter(shape, cumulative=True).kernel)


def _int8_matmul(stacked: QuantWeight, x: Rows, groups: Groups, **options: Tensor) -> Tensor:
    return torch_npu.npu_quant_grouped_matmul_dequant(
        in_floats(x), stacked.weight, stacked.scale, groups.ends, quant_mode="pertoken", **options
    )


def _static_matmul(stacked: QuantWeight, x: Rows, groups: Groups) -> Tensor:
    # The operator takes no offset and no bias. So it gets whole numbers at a scale of 1, which it
    # leaves as they are, and the bias comes after.
    assert stacked.int_bias is not None
    rows = in_floats(x)
    experts = groups.expert_of_rows(len(rows))
    whole = to_int8_by_expert(rows, stacked, experts).to(x.dtype)
    ones = torch.ones(len(rows), dtype=torch.float32, device=rows.device)
    bias = stacked.int_bias.index_select(0, experts) * stacked.scale.index_select(0, experts)
    return _int8_matmul(stacked, whole, groups, x_scale=ones).add_(bias)


def _if_it_fits(shape: GroupedShape, kernel: GroupedQuantKernel) -> Grouped:
    is_aligned = shape.num_inputs % TILE == shape.num_outputs % TILE == 0
    return [Candidate("npu_quant_grouped_matmul_dequant", kernel)] if is_aligned else []


def _prepack(stacked: QuantWeight) -> QuantWeight:
    return stacked._replace(weight=to_nz(stacked.weight))


@CANDIDATES.offer(STATIC_EXPERTS)
def _static_experts(device: Device, shape: GroupedShape) -> Grouped:
    return _if_it_fits(shape, GroupedQuantKernel(_prepack, _static_matmul))


@CANDIDATES.offer(DYNAMIC_EXPERTS)
def _dynamic_experts(device: Device, shape: GroupedShape) -> Grouped:
    return _if_it_fits(shape, GroupedQuantKernel(_prepack, _int8_matmul))
