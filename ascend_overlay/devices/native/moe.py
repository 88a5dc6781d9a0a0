"""Computes a mixture of experts in plain torch: it routes tokens and runs the experts."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.overflow import current_check

SMALLEST_SUM = 1e-20  # added to that of a token's scores, as every sigmoid may underflow


class Groups:
    """Says which of the sorted rows each expert has, in either form that an operator may take.

    Counts of [2, 0, 3] are ends of [2, 2, 5]. Any later rows belong to other workers' experts.
    """

    def __init__(self, numbers: Tensor, *, cumulative: bool) -> None:
        """`numbers` are int64, and on the device."""
        self.numbers, self.cumulative = numbers, cumulative

    @cached_property
    def ends(self) -> Tensor:
        # In floats, which an NPU sums on its fast cores. They are exact to 16 million rows.
        return self.numbers if self.cumulative else self.numbers.float().cumsum(0).long()

    @cached_property
    def counts(self) -> Tensor:
        numbers = self.numbers
        return numbers - functional.pad(numbers[:-1], (1, 0)) if self.cumulative else numbers

    def expert_of_rows(self, num_rows: int) -> Tensor:
        """Return each row's expert, in int32. The last one also gets other workers' rows."""
        rows = torch.arange(num_rows, dtype=torch.float32, device=self.numbers.device)
        has_ended = rows[:, None] >= self.ends.float()
        return has_ended.sum(1, dtype=torch.int32).clamp_(max=len(self.numbers) - 1)


# (rows in their experts' order, prepacked weight, groups, bias [experts, outputs])
GroupedMatmul = Callable[[Tensor, Tensor, Groups, Tensor | None], Tensor]
# Runs each expert on its own rows.
RunExperts = Callable[[Tensor, Groups], Tensor]


class Routing(NamedTuple):
    """Says how a layer chooses each token's experts from its router's logits."""

    top_k: int
    sigmoid: bool  # else softmax
    renormalize: bool
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    sqrt_softplus: bool = False  # in place of softmax


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `topk_weights` and `topk_ids`. The bias changes the choice, and not the weights."""
    scores = _scores(logits.float(), routing)
    scores_for_choice = scores if bias is None else scores + bias
    if routing.kept_groups < routing.groups:
        by_group = scores_for_choice.unflatten(1, (routing.groups, -1))
        best = by_group.amax(-1) if bias is None else by_group.topk(2).values.sum(-1)
        kept = best.topk(routing.kept_groups).indices
        penalty = torch.full_like(best, -torch.inf).scatter_(1, kept, 0)
        scores_for_choice = (by_group + penalty[..., None]).flatten(1)
    topk_ids = scores_for_choice.topk(routing.top_k).indices
    return to_topk_weights(routing, scores.gather(1, topk_ids)), topk_ids.int()


def route_by_table(logits: Tensor, routing: Routing, topk_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the same for experts that are chosen already."""
    scores = _scores(logits.float(), routing).gather(1, topk_ids.long())
    return to_topk_weights(routing, scores), topk_ids


def _scores(logits: Tensor, routing: Routing) -> Tensor:
    if routing.sqrt_softplus:
        return functional.softplus(logits).sqrt_()
    return logits.sigmoid() if routing.sigmoid else logits.softmax(-1)


def to_topk_weights(routing: Routing, scores: Tensor) -> Tensor:
    """Renormalize and scale the chosen experts' scores, which it may overwrite."""
    if routing.renormalize:
        scores /= scores.sum(-1, keepdim=True) + SMALLEST_SUM
    return scores if routing.scale == 1 else scores * routing.scale


def sort_and_apply(
    run: RunExperts, count: int, x: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> Tensor:
    """Sort the tokens by expert, `run` the `count` experts, and sum each token's results."""
    # As floats, which an NPU sorts on its fast cores.
    chosen, order = topk_ids.flatten().float().sort()
    ours = torch.arange(count, dtype=torch.float32, device=x.device)
    ends = (chosen <= ours.unsqueeze(1)).sum(1, dtype=torch.int32).long()
    rows = x.index_select(0, order.int() // topk_ids.shape[1])
    rows = run(rows, Groups(ends, cumulative=True))
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, topk_ids.shape)
    # The rows of other workers' experts were never written.
    by_token.masked_fill_((topk_ids == count).unsqueeze(2), 0)
    if check := current_check():  # before the routing weights scale an overflow down
        check.add(by_token.flatten(1))
    return (by_token * topk_weights.unsqueeze(2)).sum(1).to(x.dtype)


# (the function that runs the experts, their number, x, float32 topk_weights [T, top_k], int32
# topk_ids) -> each token's weighted sum. An id one past the last is another worker's expert, and
# adds nothing.
Permute = Callable[[RunExperts, int, Tensor, Tensor, Tensor], Tensor]


def run_experts(
    matmul: GroupedMatmul,
    swiglu: Callable[[Tensor], Tensor],
    gate_up: Tensor,
    down: Tensor,
    rows: Tensor,
    groups: Groups,
    biases: Sequence[Tensor] = (),
) -> Tensor:
    gate_up_bias, down_bias = biases or (None, None)
    return matmul(swiglu(matmul(rows, gate_up, groups, gate_up_bias)), down, groups, down_bias)


def matmul_per_expert(
    rows: Tensor, weight: Tensor, groups: Groups, bias: Tensor | None = None
) -> Tensor:
    def apply(expert: int, part: Tensor) -> Tensor:
        return functional.linear(part, weight[expert], None if bias is None else bias[expert])

    return for_each_expert(apply, weight.shape[1], rows, groups)


def for_each_expert(
    apply: Callable[[int, Tensor], Tensor], width: int, rows: Tensor, groups: Groups
) -> Tensor:
    """Call `apply` for each expert that has rows, and join the results. The host reads `groups`."""
    out = rows.new_empty((len(rows), width))
    stops = groups.ends.tolist()
    for expert, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        if start < stop:
            out[start:stop] = apply(expert, rows[start:stop])
    return out
