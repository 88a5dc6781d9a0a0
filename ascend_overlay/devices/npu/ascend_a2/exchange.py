"""Offers torch_npu's dispatch and combine (MC2), which exchange tokens with no wait."""

import os
from functools import partial

import torch
import torch_npu
from torch import Tensor
from torch.distributed import ProcessGroup

from ascend_overlay.devices.exchange import (
    DispatchOffer,
    Exchange,
    ExchangeShape,
    LocalExperts,
    Routed,
)
from ascend_overlay.devices.native.moe import Groups
from ascend_overlay.math_utils import round_up

_FIRST_A3 = 250  # SoC version
_MAX_TOP_K, _MAX_EXPERTS = 16, 1024
_A2_WORKERS = (*range(2, 9), 16, 32, 64, 128, 256)
_DEFAULT_BUFFER_MIB = "200"
_MIB = 2**20


def dispatch_offer(shape: ExchangeShape, num_workers: int) -> DispatchOffer | None:
    """Return the operators with their limits, which are those of their documentation."""
    hidden, top_k, own = shape.hidden_size, shape.top_k, shape.num_experts // num_workers
    given = os.environ.get("HCCL_BUFFSIZE", "")
    half_buffer = int(given if given.isdecimal() else _DEFAULT_BUFFER_MIB) * _MIB // 2
    if torch_npu.npu.get_soc_version() >= _FIRST_A3:
        fits, is_default = 1024 <= hidden <= 8192 and num_workers <= 768, True
        for_dispatch = shape.num_experts * round_up(round_up(2 * hidden, 32) + 64, 512)
        most = min(512, half_buffer // (for_dispatch + (top_k + 1) * round_up(2 * hidden, 512)))
    else:
        fits = hidden <= 7168 and hidden % 32 == 0 and num_workers in _A2_WORKERS
        is_default = num_workers >= 16 and own <= 24  # where vllm-ascend uses them
        most = min(256, (half_buffer - 2 * _MIB) // (num_workers * min(own, top_k) * 2 * hidden))
    if not fits or most < 1 or top_k > _MAX_TOP_K or shape.num_experts > _MAX_EXPERTS:
        return None
    build = partial(_on_group, shape.num_experts)
    return DispatchOffer("npu_moe_distribute_dispatch_v2", most, is_default, build)


def _on_group(num_experts: int, group: ProcessGroup) -> Exchange:
    size, rank = group.size(), group.rank()
    name = group._get_backend(torch.device("npu")).get_hccl_comm_name(rank)  # type: ignore[attr-defined]

    def exchange(experts: LocalExperts, tokens: Routed, sizes: tuple[int, ...]) -> Tensor:
        global_bs = max(sizes) * size
        rows, _, assist, counts, received, _, scales = torch_npu.npu_moe_distribute_dispatch_v2(
            tokens.x, tokens.topk_ids, name, size, rank, num_experts, global_bs=global_bs
        )
        return torch_npu.npu_moe_distribute_combine_v2(
            experts.run(rows, Groups(counts, cumulative=False)),
            tokens.topk_ids,
            assist,
            received,
            tokens.topk_weights,
            name,
            size,
            rank,
            num_experts,
            expand_scales=scales,
            global_bs=global_bs,
        )

    return exchange
