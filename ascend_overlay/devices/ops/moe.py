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
from ascend_overlay.devices.op import Op, Outcome, Resolver
from ascend_overlay.devices.ops.activation import native_activation, reference_activation
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import GPT_OSS_SWIGLU, MoEShape, SampleModel

_MAX_EXPERTS = 24  # in the trial; more than get a token


class ExpertKernel(NamedTuple):
    prepack: Callable[[Tensor], Tensor]  # lays out a weight [experts, outputs, inputs], once
    permute: Permute
    run: Callable[..., Tensor]  # (gate and up, down, sorted rows, groups, biases=both or none)
    restore: Callable[[Tensor], Tensor]  # undoes `prepack`, on a copy that is on the host
    prepack_bias: Callable[[Tensor], Tensor] = Tensor.detach  # of [experts, outputs]

    def apply(
        self,
        x: Tensor,
        gate_up: Tensor,
        down: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *biases: Tensor,
    ) -> Tensor:
        """Return each token's weighted sum of its experts' results."""
        run = partial(self.run, gate_up, down, biases=biases)
        return self.permute(run, len(down), x, topk_weights, topk_ids)


def _native(resolver: Resolver, shape: MoEShape) -> ExpertKernel:
    run = partial(run_experts, matmul_per_expert, native_activation(shape.activation))
    return ExpertKernel(Tensor.detach, sort_and_apply, run, restore=Tensor.detach)


def _trial(samples: Samples, shape: MoEShape, kernel: ExpertKernel) -> Outcome:
    count = min(shape.num_experts, _MAX_EXPERTS)
    hidden, width = _narrowed(shape.hidden_size), _narrowed(shape.intermediate_size)
    gate_up = samples.random(count, 2 * width, hidden, scale=hidden**-0.5)
    down = samples.random(count, hidden, width, scale=width**-0.5)
    prepacked = kernel.prepack(samples.put(gate_up)), kernel.prepack(samples.put(down))
    biases = [samples.random(count, size) for size in (2 * width, hidden) if shape.has_bias]
    prepacked_biases = [kernel.prepack_bias(samples.put(bias)) for bias in biases]
    gate_up_bias, down_bias = biases or torch.zeros(2)
    scale = max((shape.activation.limit or 0) / 2, 1)  # so that some products are clamped
    outcome = []
    # Biases are small beside large products, and show only beside small ones.
    for num_tokens, size in (NUM_TOKENS, scale), (1, 1.0):
        x = samples.random(num_tokens, hidden, scale=size)
        routed, weights = _draw_routes(samples, shape, num_tokens, count)
        products = torch.einsum("th,eoh->teo", x, gate_up) + gate_up_bias
        activated = reference_activation(shape.activation, products)
        by_expert = torch.einsum("tew,ehw->teh", activated, down) + down_bias
        found = kernel.apply(samples.put(x), *prepacked, *routed, *prepacked_biases)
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


def _biased_in_selftest(model: SampleModel) -> MoEShape | None:
    return model.moe._replace(activation=GPT_OSS_SWIGLU, has_bias=True) if model.moe else None


EXPERTS = Op[MoEShape, ExpertKernel](
    role="experts", native=_native, trial=_trial, selftest_shape=lambda model: model.moe
)
BIASED_EXPERTS = Op[MoEShape, ExpertKernel](
    role="biased_experts", native=_native, trial=_trial, selftest_shape=_biased_in_selftest
)
# For quantized experts, whose two matrices each have a kernel of their own.
PERMUTE = Op[MoEShape, Permute](
    role="permute_tokens",
    native=lambda resolver, shape: sort_and_apply,
    trial=_trial_permute,
    selftest_shape=lambda model: model.moe,
    native_allows_graphs=True,
)
