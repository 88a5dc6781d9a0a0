"""Routes tokens and runs experts by the operators of torch_npu that every chip has."""

from collections.abc import Callable
from functools import partial

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Pair
from ascend_overlay.devices.native.moe import (
    Groups,
    Permute,
    Routing,
    RunExperts,
    run_experts,
    sort_and_apply,
    to_topk_weights,
)
from ascend_overlay.devices.npu.layers import SWIGLU_ALIGNMENT, npu_swiglu
from ascend_overlay.devices.op import Candidate
from ascend_overlay.devices.ops.activation import (
    GATED_ACTIVATION,
    GatedShape,
    SwiGLUKernel,
    native_activation,
)
from ascend_overlay.devices.ops.moe import ExpertKernel
from ascend_overlay.devices.ops.moe_router import RouterShape
from ascend_overlay.devices.overflow import current_check
from ascend_overlay.devices.shapes import SILU, MoEShape

GROUPED_MATMUL, SOFTMAX_ROUTER = "npu_grouped_matmul", "npu_moe_gating_top_k_softmax"
MAX_GROUPS = 1024  # of a grouped matmul
_MAX_TOP_K = 1024
_CUMULATIVE, _COUNTS = 0, 1  # for group_list_type and expert_tokens_num_type alike
_ONE_TENSOR, _SPLIT_BY_ROWS = 2, 0  # split_item and group_type


def suits_softmax_router(shape: RouterShape) -> bool:
    routing = shape.routing
    is_plain = not (routing.sigmoid or shape.has_bias or routing.kept_groups < routing.groups)
    return is_plain and not routing.sqrt_softplus and routing.top_k <= _MAX_TOP_K


def softmax_router(routing: Routing, logits: Tensor) -> Pair:
    scores, topk_ids, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, k=routing.top_k)
    return to_topk_weights(routing, scores.float()), topk_ids


def permuter(shape: MoEShape, *, cumulative: bool) -> Candidate[Permute]:
    """Return the kernel of a chip whose operator counts rows cumulatively, or by expert."""
    kernel = partial(_permute_and_apply, shape.use_ep, cumulative)
    return Candidate("npu_moe_init_routing_v2", kernel)


def expert_candidates(
    device: Device, shape: MoEShape, to_format: Callable[[Tensor], Tensor], permute: Permute
) -> list[Candidate[ExpertKernel]]:
    """Return the kernels of unquantized experts."""

    def prepack(weight: Tensor) -> Tensor:
        return to_format(weight.mT.contiguous())

    def restore(weight: Tensor) -> Tensor:
        return weight.mT

    def prepack_bias(bias: Tensor) -> Tensor:
        return bias.float() if bias.dtype is torch.bfloat16 else bias  # as the operator takes it

    in_torch = native_activation(shape.activation)
    run = partial(run_experts, _with_bias, _activation(device, shape) or in_torch)
    routed = ExpertKernel(prepack, permute, run, restore, prepack_bias)
    plainly = partial(run_experts, _then_bias, in_torch)
    by_sorting = ExpertKernel(prepack, sort_and_apply, plainly, restore)
    return [
        Candidate(GROUPED_MATMUL, routed),
        Candidate(f"{GROUPED_MATMUL} (sorted by torch)", by_sorting),
    ]


def _activation(device: Device, experts: MoEShape) -> SwiGLUKernel | None:
    """Return the chip's operator for the experts' activation, if it has one."""
    shape = GatedShape.of(experts)
    if shape.activation == SILU:
        return None if shape.width % SWIGLU_ALIGNMENT else npu_swiglu
    return next((each.kernel for each in device.candidates(GATED_ACTIVATION, shape)), None)


def _with_bias(rows: Tensor, weight: Tensor, groups: Groups, bias: Tensor | None) -> Tensor:
    return grouped_matmul(rows, weight, groups, **({} if bias is None else {"bias": [bias]}))


def _then_bias(rows: Tensor, weight: Tensor, groups: Groups, bias: Tensor | None) -> Tensor:
    out = grouped_matmul(rows, weight, groups)
    return out if bias is None else out.add_(bias.index_select(0, groups.expert_of_rows(len(rows))))


def grouped_matmul(rows: Tensor, weight: Tensor, groups: Groups, **quantized: object) -> Tensor:
    """Multiply each expert's rows by its matrix. `quantized` holds the operator's scales."""
    return torch_npu.npu_grouped_matmul(
        [rows],
        [weight],
        group_list=groups.numbers,
        split_item=_ONE_TENSOR,
        group_type=_SPLIT_BY_ROWS,
        group_list_type=_CUMULATIVE if groups.cumulative else _COUNTS,
        **quantized,
    )[0]


def _permute_and_apply(
    use_ep: bool,
    cumulative: bool,
    run: RunExperts,
    count: int,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
) -> Tensor:
    rows, places, numbers, _ = torch_npu.npu_moe_init_routing_v2(
        x,
        topk_ids,
        active_num=topk_ids.numel(),
        expert_num=count + use_ep,
        expert_tokens_num_type=_CUMULATIVE if cumulative else _COUNTS,
        expert_tokens_num_flag=True,
        active_expert_range=[0, count],
    )
    rows = run(rows, Groups(numbers.long(), cumulative=cumulative))
    if not use_ep:
        if check := current_check():  # before the routing weights scale an overflow down
            check.add_permuted(rows, places.view(topk_ids.shape))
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
