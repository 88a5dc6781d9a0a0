"""Defines what MLA's kernels take and give. T is tokens, H heads and D the head size."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.kernels import Pair, QuantParams, QuantWeight
from ascend_overlay.devices.mla_cache import Slots
from ascend_overlay.devices.shapes import MLAShape


class MLAInputs(NamedTuple):
    """Holds attention whose keys are a latent and a rotated part, and whose values the latent."""

    query: Tensor  # [T, H, rank], or [T, H, D] for a kernel that is given the up-projections
    query_rope: Tensor
    cache: Sequence[Tensor]  # the latents, and the rotated parts
    scale: float
    selected: Tensor | None = None  # the positions that each token sees, from the indexer
    latent_scale: QuantParams | None = None  # if the latents are int8


class UpProjections(NamedTuple):
    """Holds the matrices between the latent and each head's key and value."""

    key: Tensor  # [H, D, rank]
    value: Tensor  # [H, rank, value size]


class Angles(NamedTuple):
    """Holds each token's rotation. Both are [T, rope size], with two equal halves."""

    cos: Tensor
    sin: Tensor


class Norm(NamedTuple):
    """Holds an RMS norm."""

    weight: Tensor
    epsilon: float


class Destination(NamedTuple):
    """Says where a step's tokens are cached, and how they are rotated before that."""

    cache: Sequence[Tensor]
    slots: Slots
    angles: Angles


class PrologShape(NamedTuple):
    """Describes all that comes before attention, in a layer whose query has a latent too."""

    mla: MLAShape
    hidden_size: int
    query_rank: int
    int8: bool  # W8A8_DYNAMIC weights, else floats

    @property
    def dtype(self) -> torch.dtype:
        return self.mla.dtype


class PrologWeights(NamedTuple):
    """Holds the weights before attention. A matrix of floats has an empty scale."""

    query_down: QuantWeight
    query_up: QuantWeight
    kv_down: QuantWeight
    key_up: Tensor
    query_norm: Norm
    kv_norm: Norm


class Queries(NamedTuple):
    """Holds what a prolog gives."""

    absorbed: Tensor  # [T, H, rank]
    rotated: Tensor
    latent: Tensor | None  # [T, query rank], if an indexer needs it


class PrologKernel(NamedTuple):
    """Turns hidden states into queries, and caches their keys."""

    prepack: Callable[[QuantWeight], QuantWeight]  # lays a matrix out for the other two, once
    linear: Callable[[Tensor, QuantWeight], Tensor]  # for steps that need the plain query
    apply: Callable[[Tensor, PrologWeights, Destination], Queries]


# (x [T, H, K], weight [H, K, N]) -> [T, H, N]
ByHeadKernel = Callable[[Tensor, Tensor], Tensor]
# Rotates neighbouring channels of [T, H, rope size], and gives them in the cache's order.
RotateKernel = Callable[[Tensor, Angles], Tensor]
# Norms and rotates [T, rank + rope size], and caches it. Gives [T, rank] and [T, 1, rope size].
WriteKernel = Callable[[Tensor, Norm, Destination], Pair]

# Each kernel here is called once a step, and returns the function that each layer calls.
AttendMLA = Callable[[MLAInputs], Tensor]
MLAKernel = Callable[[Batch], AttendMLA]
# This one gives [T, H, value size]. It is told how many tokens it may expand to K and V at a time.
Prefill = Callable[[MLAInputs, UpProjections], Tensor]
PrefillKernel = Callable[[Batch, int], Prefill]
# (query [T, H, D], weights [T, H], cached keys) -> int32 [T, top_k], padded at the end with -1.
# A position scores the weighted sum of relu(query . key).
Select = Callable[[Tensor, Tensor, Tensor], Tensor]
SelectKernel = Callable[[Batch], Select]
