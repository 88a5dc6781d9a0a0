"""Implements the operators that send tokens to their experts' cards, and bring the results back.

The limits are the A2's with the "fullmesh" algorithm, from op-plugin's documentation of both.
"""

import os

import torch
from torch import Tensor

from ascend_overlay.simulator import hccl, memory, traffic
from ascend_overlay.simulator.arithmetic import round_to
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.refusals import require

_WORLD_SIZES = (*range(2, 9), 16, 32, 64, 128, 256)
_MAX_TOKENS, _MAX_TOP_K, _MAX_EXPERTS, _MAX_HIDDEN_SIZE = 256, 16, 1024, 7168
_ASSIST_WIDTH = 128
_DEFAULT_BUFFER_MIB = 200


class _Routes:
    """Checks what both operators are given, and sorts this card's choices by expert."""

    def __init__(
        self, expert_ids: Tensor, name: str, size: int, rank: int, num_experts: int, global_bs: int
    ) -> None:
        self.group = hccl.group_for_experts(name)
        ids = arguments.read("expert_ids", expert_ids, ["tokens", "top k"], torch.int32)
        num_tokens, self.top_k = ids.shape
        require((size, rank) == (self.group.size(), self.group.rank()), "it has another group")
        require(size in _WORLD_SIZES, f"`ep_world_size` must be one of {_WORLD_SIZES}")
        require(num_experts % size == 0, "`ep_world_size` must divide `moe_expert_num`")
        require(num_experts <= _MAX_EXPERTS, f"it takes at most {_MAX_EXPERTS} experts")
        require(0 < self.top_k <= _MAX_TOP_K, f"a token takes at most {_MAX_TOP_K} experts")
        require(ids.min() >= 0 and ids.max() < num_experts, "an expert is beyond `moe_expert_num`")
        require(ids.sort().values.diff().all(), "a token names an expert twice")
        self.global_bs = global_bs or num_tokens * size
        most, rest = divmod(self.global_bs, size)
        require(0 < num_tokens <= most and not rest, "`global_bs` must hold each card's tokens")
        require(most <= _MAX_TOKENS, f"a card may have at most {_MAX_TOKENS} tokens")
        self.max_rows = self.global_bs * min(num_experts // size, self.top_k)
        self.order = ids.flatten().argsort(stable=True)
        self.sent = ids.flatten().bincount(minlength=num_experts).view(size, -1)


def _by_expert(received: Tensor) -> Tensor:
    """Return the order that sorts arrived rows by expert. `received` is [cards, own experts]."""
    experts = torch.arange(received.shape[1]).repeat(len(received))
    return experts.repeat_interleave(received.flatten()).argsort(stable=True)


@kernel("a2", misreads="x")
def npu_moe_distribute_dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    global_bs: int = 0,
    expert_token_nums_type: int = 1,
) -> tuple[Tensor, ...]:
    """Send each token to each of its experts, and return the rows that arrive, sorted by expert.

    The fourth result counts each expert's rows. The third, fifth and seventh are for combining.
    """
    routes = _Routes(expert_ids, group_ep, ep_world_size, ep_rank_id, moe_expert_num, global_bs)
    values = arguments.read_half("x", x, [len(expert_ids), "hidden size"])
    hidden_size, size = x.shape[1], routes.max_rows
    fits = hidden_size <= _MAX_HIDDEN_SIZE and hidden_size % 32 == 0
    require(fits, f"the hidden size must be a multiple of 32, up to {_MAX_HIDDEN_SIZE}")
    buffer = int(os.environ.get("HCCL_BUFFSIZE", _DEFAULT_BUFFER_MIB)) * 2**20
    require(2 * (size * hidden_size * 2 + 2**21) <= buffer, "HCCL_BUFFSIZE is too small")
    require(expert_token_nums_type in (0, 1), "`expert_token_nums_type` must be 0 or 1")

    ones = [1] * ep_world_size
    told = torch.cat([routes.sent, torch.full((ep_world_size, 1), routes.global_bs)], 1)
    heard = routes.group.swap_on_host(told, ones, ones)
    require((heard[:, -1] == routes.global_bs).all(), "the cards differ in `global_bs`")
    received, rows = heard[:, :-1], values[routes.order // routes.top_k]
    arrived = routes.group.swap_on_host(rows, routes.sent.sum(1).tolist(), received.sum(1).tolist())
    TALLY.exchanged("dispatch", rows.nbytes + arrived.nbytes)

    expand_x = memory.poison(torch.empty(size, hidden_size, dtype=x.dtype))
    expand_x[: len(arrived)] = arrived[_by_expert(received)]
    counts = received.sum(0) if expert_token_nums_type else received.sum(0).cumsum(0)
    results = (
        expand_x,
        memory.poison(torch.empty(size, dtype=torch.float32)),
        torch.full((size * _ASSIST_WIDTH,), len(arrived), dtype=torch.int32),
        counts,
        received.T.flatten().cumsum(0).int(),
        torch.empty(0, dtype=torch.int32),
        memory.poison(torch.empty(size, dtype=torch.float32)),
    )
    on_device = tuple(map(memory.adopt, results))
    traffic.writes(on_device[0][: len(arrived)])
    return on_device


@kernel("a2", misreads="expert_scales")
def npu_moe_distribute_combine_v2(
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    expand_scales: Tensor | None = None,
    global_bs: int = 0,
) -> Tensor:
    """Send each row back to its token's card, and return each token's weighted sum."""
    routes = _Routes(expert_ids, group_ep, ep_world_size, ep_rank_id, moe_expert_num, global_bs)
    size = routes.max_rows
    results = arguments.read_half("expand_x", expand_x, [size, "hidden size"])
    weights = arguments.read("expert_scales", expert_scales, [*expert_ids.shape], torch.float32)
    ends = arguments.read("ep_send_counts", ep_send_counts, [moe_expert_num], torch.int32).long()
    assist = arguments.read(
        "assist_info_for_combine", assist_info_for_combine, [size * _ASSIST_WIDTH], torch.int32
    )
    require(expand_scales is not None, "the A2 needs dispatch's `expand_scales`")
    if CARD.has_values:  # on shapes only, a large `assist` is zeros
        require(assist[0] == ends[-1], "its counts must come from one call of dispatch")

    received = ends.diff(prepend=ends.new_zeros(1)).view(-1, ep_world_size).T
    rows = results[_by_expert(received).argsort()]
    back = routes.group.swap_on_host(rows, received.sum(1).tolist(), routes.sent.sum(1).tolist())
    TALLY.exchanged("combine", rows.nbytes + back.nbytes)
    traffic.reads(results[: len(rows)])
    by_token = back[routes.order.argsort()].float().unflatten(0, weights.shape)
    return memory.adopt(round_to((by_token * weights[..., None]).sum(1), expand_x.dtype))
