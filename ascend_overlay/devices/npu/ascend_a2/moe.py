"""Offers the A2's and A3's kernels for routers and experts."""

from functools import partial

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Pair, QuantWeight
from ascend_overlay.devices.native.moe import SMALLEST_SUM, Groups, Permute, to_topk_weights
from ascend_overlay.devices.native.quantized import (
    Int8Rows,
    Rows,
    in_floats,
    propagate_non_finite,
    to_int8_by_expert,
)
from ascend_overlay.devices.npu import moe
from ascend_overlay.devices.npu.ascend_a2 import int4
from ascend_overlay.devices.npu.base import to_nz
from ascend_overlay.devices.npu.moe import GROUPED_MATMUL, MAX_GROUPS, grouped_matmul
from ascend_overlay.devices.npu.quantized import inputs_first, prepacker, quantize_by_token
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.moe import BIASED_EXPERTS, EXPERTS, PERMUTE, ExpertKernel
from ascend_overlay.devices.ops.moe_router import ROUTER, RouterKernel, RouterShape
from ascend_overlay.devices.ops.quantized_experts import (
    DYNAMIC_EXPERTS,
    DYNAMIC_EXPERTS_SWIGLU,
    INT4_EXPERTS,
    STATIC_EXPERTS,
    W4A8_BY_GROUP_EXPERTS,
    W4A16_EXPERTS,
    WEIGHT_ONLY_EXPERTS,
    GroupedQuantKernel,
    GroupedShape,
)
from ascend_overlay.devices.shapes import MoEShape
from ascend_overlay.math_utils import round_up

CANDIDATES = CandidateTable()
Grouped = list[Candidate[GroupedQuantKernel]]

_MAX_ROUTED_EXPERTS = 2048  # with each group padded to a multiple of 32
_MAX_SWIGLU_OUTPUTS = 10240


@CANDIDATES.offer(ROUTER)
def _router(device: Device, shape: RouterShape) -> list[Candidate[RouterKernel]]:
    routing = shape.routing
    if routing.sqrt_softplus:  # which no operator documents
        return []
    has_groups = routing.kept_groups < routing.groups
    groups, kept_groups = (routing.groups, routing.kept_groups) if has_groups else (1, 1)

    # The operators' weights have the logits' dtype, so those go in as float32.
    def softmax(logits: Tensor, bias: Tensor | None) -> Pair:
        return moe.softmax_router(routing, logits.float())

    def general(logits: Tensor, bias: Tensor | None) -> Pair:
        scores, topk_ids, _ = torch_npu.npu_moe_gating_top_k(
            logits.float(),
            routing.top_k,
            bias=None if bias is None else bias.float(),
            k_group=kept_groups,
            group_count=groups,
            group_select_mode=int(shape.has_bias),  # a group's best expert, or its best two
            norm_type=int(routing.sigmoid),
            routed_scaling_factor=routing.scale if routing.sigmoid else 1.0,
            eps=SMALLEST_SUM,
        )
        # It renormalizes after a sigmoid always, and after a softmax never.
        return scores if routing.sigmoid else to_topk_weights(routing, scores), topk_ids

    candidates: list[Candidate[RouterKernel]] = []
    if moe.suits_softmax_router(shape):
        candidates.append(Candidate(moe.SOFTMAX_ROUTER, softmax))
    group_size = shape.num_experts // groups
    fits = group_size > 2 and round_up(group_size, 32) * groups <= _MAX_ROUTED_EXPERTS
    if fits and (routing.renormalize or not routing.sigmoid):
        candidates.append(Candidate("npu_moe_gating_top_k", general))
    return candidates


@CANDIDATES.offer(PERMUTE)
def _permute(device: Device, shape: MoEShape) -> list[Candidate[Permute]]:
    return [moe.permuter(shape, cumulative=False)]


@CANDIDATES.offer(EXPERTS, BIASED_EXPERTS)
def _experts(device: Device, shape: MoEShape) -> list[Candidate[ExpertKernel]]:
    if shape.num_experts > MAX_GROUPS:
        return []
    permute = moe.permuter(shape, cumulative=False).kernel
    return moe.expert_candidates(device, shape, Tensor.detach, permute)


def _transposed(weight: Tensor) -> Tensor:
    return weight.mT.contiguous()


def _tiled(weight: Tensor) -> Tensor:
    torch_npu.npu.config.allow_internal_format = True  # or the cast would leave it plain
    return to_nz(_transposed(weight))


def _if_it_fits(shape: GroupedShape, kernel: GroupedQuantKernel) -> Grouped:
    return [Candidate(GROUPED_MATMUL, kernel)] if shape.num_experts <= MAX_GROUPS else []


@CANDIDATES.offer(STATIC_EXPERTS)
def _static_experts(device: Device, shape: GroupedShape) -> Grouped:
    def apply(stacked: QuantWeight, x: Rows, groups: Groups) -> Tensor:
        rows = in_floats(x)
        out = grouped_matmul(
            to_int8_by_expert(rows, stacked, groups.expert_of_rows(len(rows))),
            stacked.weight,
            groups,
            bias=[stacked.int_bias],
            scale=[stacked.scale],
            output_dtype=x.dtype,
        )
        return propagate_non_finite(x, out)

    def prepack(stacked: QuantWeight) -> QuantWeight:
        # With a bias, a bfloat16 result needs a bfloat16 scale.
        scale = stacked.scale if shape.dtype == torch.float16 else stacked.scale.to(shape.dtype)
        return stacked._replace(weight=_transposed(stacked.weight), scale=scale)

    return _if_it_fits(shape, GroupedQuantKernel(prepack, apply))


@CANDIDATES.offer(DYNAMIC_EXPERTS)
def _dynamic_experts(device: Device, shape: GroupedShape) -> Grouped:
    def apply(stacked: QuantWeight, x: Rows, groups: Groups) -> Tensor:
        rows = quantize_by_token(x)
        return grouped_matmul(
            rows.values,
            stacked.weight,
            groups,
            scale=[stacked.scale],
            per_token_scale=[rows.scale],
            output_dtype=x.dtype,
        )

    return _if_it_fits(shape, GroupedQuantKernel(prepacker(_transposed), apply))


@CANDIDATES.offer(DYNAMIC_EXPERTS_SWIGLU)
def _dynamic_experts_swiglu(device: Device, shape: GroupedShape) -> Grouped:
    def apply(stacked: QuantWeight, x: Rows, groups: Groups) -> Rows:
        rows = quantize_by_token(x)
        values, scale, _ = torch_npu.npu_grouped_matmul_swiglu_quant(
            rows.values, stacked.weight, groups.ends, stacked.scale, rows.scale
        )
        return Int8Rows(values, scale, x.dtype)

    # It finds the matrix's sizes from its NZ tiles, which are 16 inputs by 32 outputs.
    is_aligned = shape.num_inputs % 16 == shape.num_outputs % 32 == 0
    if not is_aligned or shape.num_outputs > _MAX_SWIGLU_OUTPUTS:
        return []
    kernel = GroupedQuantKernel(prepacker(_tiled), apply)
    return [Candidate("npu_grouped_matmul_swiglu_quant", kernel)]


@CANDIDATES.offer(WEIGHT_ONLY_EXPERTS)
def _weight_only_experts(device: Device, shape: GroupedShape) -> Grouped:
    def prepack(stacked: QuantWeight) -> tuple[QuantWeight, Tensor]:
        scale = stacked.scale.to(shape.dtype)
        return QuantWeight(_transposed(stacked.weight), scale), torch.zeros_like(scale)

    def apply(prepacked: tuple[QuantWeight, Tensor], x: Rows, groups: Groups) -> Tensor:
        (weight, scale, *_), offset = prepacked
        return grouped_matmul(
            in_floats(x), weight, groups, antiquant_scale=[scale], antiquant_offset=[offset]
        )

    return _if_it_fits(shape, GroupedQuantKernel(prepack, apply))


def _fits_int4(shape: GroupedShape) -> bool:
    too_large = shape.num_experts > MAX_GROUPS or shape.num_inputs > int4.MAX_GROUPED_INPUTS
    return not too_large and shape.num_outputs % int4.PER_INT32 == 0


@CANDIDATES.offer(W4A8_BY_GROUP_EXPERTS)
def _w4a8_by_group_experts(device: Device, shape: GroupedShape) -> Grouped:
    # Tensor parallelism may leave a worker one group, of any size.
    if not _fits_int4(shape) or shape.group_size not in (int4.GROUP_SIZE, shape.num_inputs):
        return []
    kernel = GroupedQuantKernel(int4.pack_groups, int4.grouped_product)
    documented = shape.group_size == int4.GROUP_SIZE
    return [Candidate(f"{GROUPED_MATMUL} (packed int4, scales by group)", kernel, documented)]


@CANDIDATES.offer(W4A16_EXPERTS)
def _w4a16_experts(device: Device, shape: GroupedShape) -> Grouped:
    def prepack(stacked: QuantWeight) -> QuantWeight:
        stacked = inputs_first(shape.dtype, stacked)
        return stacked._replace(weight=stacked.weight.view(torch.int32))

    def apply(stacked: QuantWeight, x: Rows, groups: Groups) -> Tensor:
        return grouped_matmul(
            in_floats(x),
            stacked.weight,
            Groups(groups.counts, cumulative=False),
            antiquant_scale=[stacked.scale],
            antiquant_offset=[stacked.offset],
        )

    if shape.num_outputs % int4.PER_INT32:
        return []
    return _if_it_fits(shape, GroupedQuantKernel(prepack, apply))


@CANDIDATES.offer(INT4_EXPERTS)
def _int4_experts(device: Device, shape: GroupedShape) -> Grouped:
    def candidate(name: str, *, by_group: bool) -> Candidate[GroupedQuantKernel]:
        kernel = GroupedQuantKernel(partial(int4.pack, by_group=by_group), int4.grouped_product)
        return Candidate(f"{GROUPED_MATMUL} ({name})", kernel, documented=by_group)

    if not _fits_int4(shape):
        return []
    # vllm-ascend passes one scale for each output. Huawei documents only one for each group.
    candidates = [candidate("packed int4", by_group=False)]
    if shape.num_inputs % int4.GROUP_SIZE == 0:
        candidates.append(candidate("packed int4, scales by group", by_group=True))
    return candidates
