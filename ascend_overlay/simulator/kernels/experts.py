"""Implements the operators that sort tokens by expert, and that sum each token's results."""

from collections.abc import Sequence

import torch

from ascend_overlay.simulator import memory
from ascend_overlay.simulator.arithmetic import round_to
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.refusals import require

_CUMULATIVE, _COUNTS = 0, 1


@kernel("310p", "a2", misreads="x")
def npu_moe_init_routing_v2(
    x: torch.Tensor,
    expert_idx: torch.Tensor,
    *,
    active_num: int = -1,
    expert_num: int = -1,
    expert_tokens_num_type: int = _CUMULATIVE,
    expert_tokens_num_flag: bool = False,
    active_expert_range: Sequence[int] = (),
) -> tuple[torch.Tensor, ...]:
    """Sort the tokens by expert, with a row for each of a token's top k.

    Returns the rows, the row of each entry of `expert_idx` (-1 if its expert is not active), the
    experts' token counts, and an unused tensor.
    """
    values = arguments.read_half("x", x, ["tokens", "hidden size"])
    experts = arguments.read("expert_idx", expert_idx, [len(x), "top k"], torch.int32).flatten()
    require(active_num in (-1, 0, len(experts)), "only routing without drops is simulated")
    require(expert_tokens_num_flag, "`expert_tokens_num_flag` must be True")
    require(experts.min() >= 0 and experts.max() < expert_num, "an expert is beyond `expert_num`")
    first, stop = active_expert_range or (0, expert_num)
    require(0 <= first < stop <= expert_num, "`active_expert_range` must lie within `expert_num`")
    limited = CARD.chip.limited_experts
    wanted = _CUMULATIVE if limited else _COUNTS
    require(expert_tokens_num_type == wanted, f"`expert_tokens_num_type` must be {wanted}")
    require(not limited or stop - first == expert_num, "it takes all experts or none")
    require(not limited or x.shape[1] % 16 == 0, "16 must divide the hidden size")

    by_expert = [(experts == expert).nonzero().flatten() for expert in range(first, stop)]
    order = torch.cat(by_expert)
    counts = torch.tensor(list(map(len, by_expert)))
    rows = memory.poison(torch.empty(len(experts), x.shape[1], dtype=x.dtype))
    rows[: len(order)] = values[order // expert_idx.shape[1]]
    row_indices = torch.full_like(experts, -1)
    row_indices[order] = torch.arange(len(order), dtype=torch.int32)
    counts = counts.cumsum(0).int() if limited else counts
    unused = torch.empty_like(counts) if limited else torch.empty(len(experts), dtype=torch.float32)
    return tuple(map(memory.adopt, (rows, row_indices, counts, memory.poison(unused))))


@kernel("310p", "a2", misreads="permuted_tokens")
def npu_moe_token_unpermute(
    permuted_tokens: torch.Tensor, sorted_indices: torch.Tensor, probs: torch.Tensor
) -> torch.Tensor:
    """Return each token's sum of its experts' rows, weighted by `probs`."""
    rows = arguments.read_half("permuted_tokens", permuted_tokens, ["rows", "hidden size"])
    row_indices = arguments.read("sorted_indices", sorted_indices, [len(rows)], torch.int32)
    topk_weights = arguments.read("probs", probs, ["tokens", "top k"], rows.dtype)
    require(topk_weights.numel() == len(rows), "`probs` must have an entry for each row")
    require(row_indices.min() >= 0 and row_indices.max() < len(rows), "an index is out of range")
    weighted = rows[row_indices].float() * topk_weights.reshape(-1, 1)
    return memory.adopt(round_to(weighted.unflatten(0, topk_weights.shape).sum(1), rows.dtype))
