"""Implements the MoE operators: permuting tokens by expert, the grouped matmul, and unpermuting."""

from collections.abc import Sequence

import torch

from ascend_overlay.simulator import formats, memory
from ascend_overlay.simulator.arithmetic import round_to
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.refusals import require

_CUMULATIVE, _COUNTS = 0, 1
_MAX_GROUPS = 1024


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


@kernel("310p", "a2", misreads="x")
def npu_grouped_matmul(
    x: Sequence[torch.Tensor],
    weight: Sequence[torch.Tensor],
    *,
    group_list: torch.Tensor,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = _CUMULATIVE,
    scale: Sequence[torch.Tensor] = (),
    per_token_scale: Sequence[torch.Tensor] = (),
    output_dtype: torch.dtype | None = None,
) -> list[torch.Tensor]:
    """Multiply each group of rows by its expert's weight. Later rows are left unwritten."""
    is_single = len(x) == len(weight) == 1 and split_item in (2, 3) and group_type == 0
    require(is_single, "only one tensor, split by rows, is simulated")
    if scale:
        require(not CARD.chip.limited_experts, "it takes float16 only")
        require(per_token_scale and output_dtype, "int8 needs `per_token_scale` and `output_dtype`")
        rows = arguments.read("x", x[0], ["rows", "inputs"], torch.int8)
    else:
        rows = arguments.read_half("x", x[0], ["rows", "inputs"])
    arguments.require_on_device("weight", weight[0])
    arguments.require_tensor("weight", weight[0], rows.dtype, ["experts", rows.shape[1], "outputs"])
    weights = memory.host_alias(weight[0])
    sizes = arguments.read("group_list", group_list, [len(weights)], torch.int64)
    if group_list_type == _CUMULATIVE:
        sizes = sizes.diff(prepend=sizes.new_zeros(1))
    require(sizes.min() >= 0 and sizes.sum() <= len(rows), "`group_list` does not fit the rows")
    if CARD.chip.limited_experts:
        require(formats.keeps_tiles(weight[0]), "`weight` must be in format NZ, cast in this shape")
        require(weights.shape[2] % 16 == 0, "16 must divide the outputs")
        require(len(weights) <= _MAX_GROUPS, f"it takes at most {_MAX_GROUPS} groups")
        require(sizes.sum() == len(rows), "the groups must cover every row")

    out = memory.poison(torch.empty(len(rows), weights.shape[2], dtype=torch.float32))
    start = 0
    for matrix, size in zip(weights, sizes.tolist(), strict=True):
        if size:
            out[start : start + size] = rows[start : start + size].float() @ matrix.float()
        start += size
    if scale:
        factors = arguments.read("scale", scale[0], weights.shape[::2], torch.float32)
        out[:start] *= factors.repeat_interleave(sizes, 0)
        token_scales = arguments.read(
            "per_token_scale", per_token_scale[0], [len(rows)], torch.float32
        )
        out *= token_scales[:, None]
    return [memory.adopt(round_to(out, output_dtype or rows.dtype))]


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
