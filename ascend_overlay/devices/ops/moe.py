"""Defines the sorting of tokens by expert, and the unquantized experts of a mixture."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import Pair
from ascend_overlay.devices.native.moe import (
    Groups,
    Permute,
    for_each_expert,
    matmul_per_expert,
    run_experts,
    sort_and_apply,
)
from ascend_overlay.devices.op import Op, Outcome
from ascend_overlay.devices.ops.activation import native_swiglu
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import MoEShape

_MAX_EXPERTS = 24  # in the trial; more than get a token


class ExpertKernel(NamedTuple):
    prepack: Callable[[Tensor], Tensor]  # lays out a weight [experts, outputs, inputs], once
    permute: Permute
    run: Callable[[Tensor, Tensor, Tensor, Groups], Tensor]  # (gate and up, down, sorted rows, ...)
    restore: Callable[[Tensor], Tensor]  # undoes `prepack`, on a copy that is on the host

    def apply(
        self, x: Tensor, gate_up: Tensor, down: Tensor, topk_weights: Tensor, topk_ids: Tensor
    ) -> Tensor:
        """Return each token's weighted sum of its experts' results."""
        return self.permute(partial(self.run, gate_up, down), len(down), x, topk_weights, topk_ids)


_NATIVE = ExpertKernel(
    prepack=Tensor.detach,
    permute=sort_and_apply,
    run=partial(run_experts, matmul_per_expert, native_swiglu),
    restore=Tensor.detach,
)


def _trial(samples: Samples, shape: MoEShape, kernel: ExpertKernel) -> Outcome:
    count = min(shape.num_experts, _MAX_EXPERTS)
    hidden, width = _narrowed(shape.hidden_size), _narrowed(shape.intermediate_size)
    gate_up = samples.random(count, 2 * width, hidden, scale=hidden**-0.5)
    down = samples.random(count, hidden, width, scale=width**-0.5)
    prepacked = kernel.prepack(samples.put(gate_up)), kernel.prepack(samples.put(down))
    outcome = []
    for num_tokens in NUM_TOKENS, 1:
        x = samples.random(num_tokens, hidden)
        routed, weights = _draw_routes(samples, shape, num_tokens, count)
        gate, up = torch.einsum("th,eoh->teo", x, gate_up).chunk(2, -1)
        by_expert = torch.einsum("tew,ehw->teh", gate * gate.sigmoid() * up, down)
        found = kernel.apply(samples.put(x), *prepacked, *routed)
        outcome.append((found, (by_expert * weights[..., None]).sum(1)))
    return outcome


def _trial_permute(samples: Samples, shape: MoEShape, kernel: Permute) -> Outcome:
    count, hidden = min(shape.num_experts, _MAX_EXPERTS), _narrowed(shape.hidden_size)
    factors = samples.random(count, hidden)
    on_device = samples.put(factors)

    def run(rows: Tensor, groups: Groups) -> Tensor:
        return for_each_expert(lambda n, part: part * on_device[n], hidden, rows, groups)

    outcome = []
    for num_tokens in NUM_TOKENS, 1:
        x = samples.random(num_tokens, hidden)
        routed, weights = _draw_routes(samples, shape, num_tokens, count)
        outcome.append((kernel(run, count, samples.put(x), *routed), weights @ factors * x))
    return outcome


def _draw_routes(
    samples: Samples, shape: MoEShape, num_tokens: int, count: int
) -> tuple[Pair, Tensor]:
    """Return `topk_weights` and `topk_ids` on the device, and each local expert's weights."""
    scores = samples.random(num_tokens, 2 * count if shape.use_ep else count)
    scores[-1, 0] = 4  # so that some expert here is chosen
    topk_weights, topk_ids = scores.sigmoid().topk(min(shape.top_k, scores.shape[1]))
    weights = torch.zeros_like(scores).scatter(1, topk_ids, topk_weights)[:, :count]
    return (samples.move(topk_weights), samples.move(topk_ids.clamp(max=count).int())), weights


def _narrowed(size: int) -> int:
    """Return a small size that is as well or as badly aligned as `size`."""
    return min(size, 256 + size % 64)


EXPERTS = Op[MoEShape, ExpertKernel](
    role="experts",
    native=lambda resolver, shape: _NATIVE,
    trial=_trial,
    selftest_shape=lambda model: model.moe,
)
# For quantized experts, whose two matrices each have a kernel of their own.
PERMUTE = Op[MoEShape, Permute](
    role="permute_tokens",
    native=lambda resolver, shape: sort_and_apply,
    trial=_trial_permute,
    selftest_shape=lambda model: model.moe,
    native_allows_graphs=True,
)
