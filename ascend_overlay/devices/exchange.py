"""Defines how workers exchange tokens, when each has only some of a layer's experts."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ascend_overlay.devices.native.moe import RunExperts


class ExchangeShape(NamedTuple):
    dtype: torch.dtype
    hidden_size: int
    num_experts: int  # of the whole layer
    top_k: int


class Peers(Protocol):
    """Names the workers that exchange tokens. vLLM's GroupCoordinator is one."""

    world_size: int
    rank_in_group: int
    device_group: ProcessGroup

    def all_reduce(self, input_: Tensor) -> Tensor: ...

    def all_gather(self, input_: Tensor, dim: int) -> Tensor: ...

    def reduce_scatter(self, input_: Tensor, dim: int) -> Tensor: ...


class Routed(NamedTuple):
    """Holds tokens with their experts, which are numbered as in the whole layer."""

    x: Tensor
    topk_weights: Tensor  # float32 [tokens, top_k]
    topk_ids: Tensor  # int32


class LocalExperts(NamedTuple):
    """Holds the ways to run this worker's experts, or its part of each."""

    apply: Callable[[Routed], Tensor]  # gives what they add to each token's weighted sum
    run: RunExperts  # on rows that are sorted by its own experts


# (this worker's experts, its tokens, each worker's number of tokens) -> each token's weighted sum
Exchange = Callable[[LocalExperts, Routed, tuple[int, ...]], Tensor]


class DispatchOffer(NamedTuple):
    """Describes operators that send each token straight to its experts, with no wait."""

    name: str
    max_tokens: int  # of one worker
    is_default: bool  # else it serves only on request
    build: Callable[[ProcessGroup], Exchange]  # on a group that no other collective uses
