"""Implements the routers of a mixture of experts. Of equal scores, the lower expert wins."""

import torch

from ascend_overlay.math_utils import round_up
from ascend_overlay.simulator import memory, traffic
from ascend_overlay.simulator.arithmetic import round_to
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.refusals import require

_MAX_EXPERTS, _GROUP_ALIGNMENT = 2048, 32
_MAX_TOP_K = 1024
_MAX_TOKENS_ON_310P = 1024


@kernel("310p", "a2", misreads="x")
def npu_moe_gating_top_k_softmax(
    x: torch.Tensor, finished: None = None, k: int = 1
) -> tuple[torch.Tensor, ...]:
    """Return each row's `k` largest probabilities, their experts, and a numbering of them."""
    require(finished is None, "`finished` is not simulated")
    if CARD.chip.limited_experts:
        logits = arguments.read("x", x, ["tokens", "experts"]).float()
        require(len(x) <= _MAX_TOKENS_ON_310P, f"it takes at most {_MAX_TOKENS_ON_310P} tokens")
    else:
        logits = _read_logits(x)
    require(0 < k <= min(x.shape[1], _MAX_TOP_K), f"`k` must be 1 to {_MAX_TOP_K}, and fit `x`")
    scores = logits.softmax(1)
    experts = _best(scores, k)
    numbers = torch.arange(experts.numel()).view(k, -1).T.contiguous()
    results = round_to(scores.gather(1, experts), x.dtype), experts.int(), numbers.int()
    return tuple(map(memory.adopt, results))


@kernel("a2", misreads="x")
def npu_moe_gating_top_k(
    x: torch.Tensor,
    k: int,
    *,
    bias: torch.Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[torch.Tensor, ...]:
    """Choose `k` experts within the best groups. Return their weights, them, and unused scores.

    The weights of a sigmoid (`norm_type` 1) are renormalized, and those of a softmax are not.
    """
    logits = _read_logits(x)
    require(renorm == 0, "`renorm` must be 0")
    require({norm_type, group_select_mode} <= {0, 1}, "the type and the mode must be 0 or 1")
    require(1 <= k_group <= group_count, "`k_group` must be 1 to `group_count`")
    size, rest = divmod(x.shape[1], group_count)
    require(size > 2 and not rest, "the groups must be equal, and have over 2 experts")
    padded = round_up(size, _GROUP_ALIGNMENT) * group_count
    require(padded <= _MAX_EXPERTS, f"it takes {_MAX_EXPERTS} experts, with groups padded to 32")
    require(1 <= k <= size * k_group, "`k` must be at least 1, and fit the chosen groups")

    scores = merits = logits.sigmoid() if norm_type else logits.softmax(1)
    if bias is not None:
        merits = scores + arguments.read("bias", bias, [x.shape[1]], x.dtype)
    by_group = merits.view(len(x), group_count, size)
    group_merits = by_group.topk(1 + group_select_mode).values.sum(2)
    is_dropped = torch.ones(len(x), group_count, dtype=torch.bool)
    is_dropped.scatter_(1, _best(group_merits, k_group), False)
    experts = _best(by_group.masked_fill(is_dropped[..., None], -torch.inf).flatten(1), k)
    weights = scores.gather(1, experts)
    if norm_type:
        weights /= weights.sum(1, keepdim=True) + eps
    unused = memory.adopt(memory.poison(torch.empty_like(logits)))
    traffic.ignores(unused)
    weights = round_to(weights * routed_scaling_factor, x.dtype)
    return memory.adopt(weights), memory.adopt(experts.int()), unused


def _read_logits(x: torch.Tensor) -> torch.Tensor:
    if x.dtype is torch.float32:
        return arguments.read("x", x, ["tokens", "experts"], x.dtype)
    return arguments.read_half("x", x, ["tokens", "experts"]).float()


def _best(merits: torch.Tensor, count: int) -> torch.Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)[:, :count].contiguous()
