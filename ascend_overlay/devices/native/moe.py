"""Computes a mixture of experts in plain torch: it routes tokens and runs the experts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.overflow import current_check

# (rows in their experts' order, prepacked weight, int64 row at which each expert ends)
GroupedMatmul = Callable[[Tensor, Tensor, Tensor], Tensor]


class Routing(NamedTuple):
    """Says how a layer chooses each token's experts from its router's logits."""

    top_k: int
    sigmoid: bool  # else softmax
    renormalize: bool
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `topk_weights` and `topk_ids`. The bias changes the choice, and not the weights."""
    scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(-1)
    scores_for_choice = scores if bias is None else scores + bias
    if routing.kept_groups < routing.groups:
        by_group = scores_for_choice.unflatten(1, (routing.groups, -1))
        best = by_group.amax(-1) if bias is None else by_group.topk(2).values.sum(-1)
        kept = best.topk(routing.kept_groups).indices
        penalty = torch.full_like(best, -torch.inf).scatter_(1, kept, 0)
        scores_for_choice = (by_group + penalty[..., None]).flatten(1)
    topk_ids = scores_for_choice.topk(routing.top_k).indices
    topk_weights = scores.gather(1, topk_ids)
    if routing.renormalize:
        topk_weights /= topk_weights.sum(-1, keepdim=True) + 1e-20  # every sigmoid may underflow
    return topk_weights if routing.scale == 1 else topk_weights * routing.scale, topk_ids.int()


def apply_experts(
    matmul: GroupedMatmul,
    swiglu: Callable[[Tensor], Tensor],
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
) -> Tensor:
    def compute(rows: Tensor, ends: Tensor) -> Tensor:
        return matmul(swiglu(matmul(rows, gate_up, ends)), down, ends)

    return sort_and_apply(compute, len(down), x, topk_weights, topk_ids)


def sort_and_apply(
    compute: Callable[[Tensor, Tensor], Tensor],
    count: int,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
) -> Tensor:
    """Sort the tokens by expert, run `compute` on them, and sum each token's weighted results.

    `compute` gets the sorted rows, and the row at which each of the `count` experts' end.
    """
    # As floats, which an NPU sorts on its fast cores.
    chosen, order = topk_ids.flatten().float().sort()
    ours = torch.arange(count, dtype=torch.float32, device=x.device)
    ends = (chosen <= ours[:, None]).sum(1, dtype=torch.int32).long()
    rows = x.index_select(0, order.int() // topk_ids.shape[1])
    rows = compute(rows, ends)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, topk_ids.shape)
    # The rows of other workers' experts were never written.
    by_token.masked_fill_((topk_ids == count)[..., None], 0)
    if check := current_check():  # before the routing weights scale an overflow down
        check.add(by_token.flatten(1))
    return (by_token * topk_weights[..., None]).sum(1).to(x.dtype)


def matmul_per_expert(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return for_each_expert(
        lambda n, part: functional.linear(part, weight[n]), weight.shape[1], rows, ends
    )


def for_each_expert(
    apply: Callable[[int, Tensor], Tensor], width: int, rows: Tensor, ends: Tensor
) -> Tensor:
    """Call `apply` for each expert that has rows, and join the results."""
    out = rows.new_empty((len(rows), width))
    stops = ends.tolist()
    for expert, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        if start < stop:
            out[start:stop] = apply(expert, rows[start:stop])
    return out
