"""Defines the router of a mixture, from its logits to each token's experts and their weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.kernels import Pair
from ascend_overlay.devices.native.moe import Routing, route
from ascend_overlay.devices.op import TOLERANCE, Op, Outcome
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import SampleModel

# (logits [T, experts], the bias if the shape has one) -> float32 topk_weights, int32 topk_ids
RouterKernel = Callable[[Tensor, Tensor | None], Pair]

_NUM_DRAWN = 128  # tokens, of which the trial keeps those furthest from a tie


class RouterShape(NamedTuple):
    """Describes a router. Its logits are in `dtype` or in float32."""

    dtype: torch.dtype
    num_experts: int  # of all workers
    routing: Routing
    has_bias: bool


def _trial(samples: Samples, shape: RouterShape, kernel: RouterKernel) -> Outcome:
    logits = samples.random(_NUM_DRAWN, shape.num_experts)
    logits[-32:, -1] = 3  # so that the very last logit counts
    bias = samples.random(shape.num_experts).float() / 8 if shape.has_bias else None
    expected, leads = _reference(shape.routing, logits, bias)
    kept = leads.topk(NUM_TOKENS).indices.sort().values
    logits, expected = logits[kept], expected[kept]
    on_device = None if bias is None else samples.move(bias)
    outcome = []
    for given in samples.put(logits), samples.move(logits[:1]):
        topk_weights, topk_ids = (x.cpu() for x in kernel(given, on_device))
        # By expert, as the order of a token's experts means nothing.
        is_chosen = topk_ids[..., None] == torch.arange(shape.num_experts)
        found = (is_chosen * topk_weights[..., None]).sum(1)
        outcome.append((found, expected[: len(given)]))
    return outcome


def _reference(routing: Routing, logits: Tensor, bias: Tensor | None) -> Pair:
    """Return each expert's weight for each token, and how far each token was from a tie."""
    scores = 1 / (1 + (-logits).exp()) if routing.sigmoid else logits.log_softmax(1).exp()
    if routing.sqrt_softplus:
        scores = (1 + logits.exp()).log() ** 0.5
    merits = (scores if bias is None else scores + bias).view(len(logits), routing.groups, -1)
    leaders = merits.sort(descending=True).values[..., : 1 if bias is None else 2]
    is_kept, group_leads = _best(leaders.sum(-1), routing.kept_groups)
    is_chosen, leads = _best(merits.where(is_kept[..., None], -9).flatten(1), routing.top_k)
    weights = scores * is_chosen
    total = weights.sum(1, keepdim=True) if routing.renormalize else 1
    return weights / total * routing.scale, leads.minimum(group_leads)


def _best(merits: Tensor, count: int) -> Pair:
    """Return which are the best `count` of each row, and their relative lead over the rest."""
    ranked = functional.pad(merits.sort(descending=True).values, (0, 1), value=-9)
    last, runner_up = ranked[:, count - 1], ranked[:, count]
    return merits >= last[:, None], (last - runner_up) / last.abs()


def _selftest_shape(model: SampleModel) -> RouterShape | None:
    if not (moe := model.moe):
        return None
    if model.mla:  # DeepSeek-V3's
        grouped = Routing(moe.top_k, True, renormalize=True, scale=2.5, groups=8, kept_groups=4)
        return RouterShape(moe.dtype, 256, grouped, has_bias=True)
    plain = Routing(moe.top_k, sigmoid=False, renormalize=True)
    return RouterShape(moe.dtype, moe.num_experts, plain, has_bias=False)


ROUTER = Op[RouterShape, RouterKernel](
    role="router",
    native=lambda resolver, shape: lambda logits, bias: route(logits, shape.routing, bias),
    trial=_trial,
    selftest_shape=_selftest_shape,
    tolerance=lambda shape: min(TOLERANCE[shape.dtype], TOLERANCE[torch.float16]),
    native_allows_graphs=True,
)
