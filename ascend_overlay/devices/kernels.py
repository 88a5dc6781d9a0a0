"""What the runner asks a device to compute. T is tokens, H heads and D the head size."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ascend_overlay.devices.batch import Batch

Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class ModelShape:
    """The sizes that decide which kernels can serve a model, as one worker holds it."""

    dtype: torch.dtype
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    block_size: int


class AttentionInputs(NamedTuple):
    """One layer's tensors, each [T, H, D]. The cache already holds `key` and `value`."""

    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor
    cache: Pair
    scale: float

    def take(self, tokens: slice) -> "AttentionInputs":
        query, key, value, out = (tensor[tokens] for tensor in self[:4])
        return AttentionInputs(query, key, value, out, self.cache, self.scale)


Attend = Callable[[AttentionInputs], None]
# Runs once a step, and returns what each layer calls.
AttentionKernel = Callable[[Batch], Attend]


class LinearKernel(NamedTuple):
    prepare: Callable[[Tensor], Tensor]  # lays a weight out for `apply`, once
    apply: Callable[[Tensor, Tensor, Tensor | None], Tensor]  # (x, prepared weight, bias)


class Candidate(NamedTuple):
    """One way to compute a field of Kernels."""

    name: str
    kernel: Any
    documented: bool = True  # False for sizes on which the maker is silent: the trial decides


@dataclass(frozen=True)
class Kernels:
    linear: LinearKernel
    # (x, weight, epsilon)
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    # (x, residual, weight, epsilon) -> (the sum normed, the sum)
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], Pair]
    # silu(first half) * second half
    swiglu: Callable[[Tensor], Tensor]
    # (query, key, cos, sin), the last two [T, D]. Pairs the halves. May overwrite query and key.
    rotary: Callable[[Tensor, Tensor, Tensor, Tensor], Pair]
    # (key, value, cache, int32 slots on the device)
    write_cache: Callable[[Tensor, Tensor, Pair, Tensor], None]
    decode: AttentionKernel  # one query token a request
    prefill: AttentionKernel  # nothing cached, and at most MAX_PREFILL_LEN tokens a request
    chunked_prefill: AttentionKernel  # any batch


MAX_PREFILL_LEN = 2048  # bounds the square mask that a prefill kernel may need
MAX_REQUESTS = 2000  # in one batch; the lowest of any attention operator's limits
