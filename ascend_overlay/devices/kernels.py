"""Defines what kernels take and give. T is tokens, H heads and D the head size."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.mamba_batch import StateBatch

Pair = tuple[Tensor, Tensor]

MAX_PREFILL_LEN = 2048  # bounds the square mask that a prefill kernel may need
MAX_REQUESTS = 2000  # in one batch; the lowest of any attention operator's limits
# CANN's decode attention splits a long context among cores that a small batch would leave idle. It
# does so above 1,024 tokens, or from 2,048 where heads share their K and V (ops-transformer,
# `IsFlashDecode`).
MAX_UNSPLIT_LEN = 1024
SPLIT_KV_LEN = 2048 + 30  # at which a lone request takes that path, if any batch does


class QuantParams(NamedTuple):
    """Says that an int8 q stands for (q - offset) * scale, for each channel or for all."""

    scale: Tensor  # float32, as is the offset
    offset: Tensor


class QuantWeight(NamedTuple):
    """Holds a quantized matrix."""

    weight: Tensor  # int8 [outputs, inputs]
    scale: Tensor  # float32 [outputs]: what one unit of a sum of products is worth
    # For a fixed range of inputs.
    input_scale: Tensor | None = None
    input_offset: Tensor | None = None
    int_bias: Tensor | None = None  # int32, added to the sums
    # By group, this and `scale` are [outputs, groups], and q stands for (q + offset) * scale.
    offset: Tensor | None = None
    input_order: Tensor | None = None  # the input that each column takes, if they are permuted

    def to(self, device: torch.device) -> "QuantWeight":
        """Return a copy on `device`."""
        return QuantWeight(*tree_map_only(Tensor, lambda x: x.to(device, copy=True), tuple(self)))


class AttentionInputs(NamedTuple):
    """Holds one layer's tensors, each [T, H, D]. A cache already holds `key` and `value`."""

    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor
    cache: Sequence[Tensor]
    scale: float
    kv_scales: Sequence[QuantParams] = ()  # of K and V, if the cache is int8
    sinks: Tensor | None = None  # [H], if the shape has them

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    def take(self, tokens: slice) -> "AttentionInputs":
        """Return the inputs of some tokens."""
        query, key, value = (tensor[tokens] for tensor in self.qkv)
        return self._replace(query=query, key=key, value=value, out=self.out[tokens])


class ScanInputs(NamedTuple):
    """Holds the inputs of a recurrence that gives state @ query for each token.

    Before that, state = exp(log_decay) * state + update x key. The update is `value` or, by the
    delta rule, beta * (value - the decayed state @ key). The result is float32, and so are all
    inputs but `beta` and `states`.
    """

    query: Tensor  # [T, key heads, key size]
    key: Tensor
    value: Tensor  # [T, value heads, value size]
    log_decay: Tensor  # [T, value heads]
    beta: Tensor | None
    states: Tensor  # the cache, updated in place

    def take(self, tokens: slice) -> "ScanInputs":
        """Return the inputs of some tokens."""
        return self._replace(
            query=self.query[tokens],
            key=self.key[tokens],
            value=self.value[tokens],
            log_decay=self.log_decay[tokens],
            beta=None if self.beta is None else self.beta[tokens],
        )


# (key, value, cache, int32 slots on the device)
WriteCache = Callable[[Tensor, Tensor, Sequence[Tensor], Tensor], None]

# Each kernel here is called once a step, and returns the function that each layer calls.
Attend = Callable[[AttentionInputs], None]
AttentionKernel = Callable[[Batch], Attend]
# (x [T, C], float32 weight [width, C], bias, cached last inputs [blocks, width - 1, C]) -> float32,
# after SiLU.
Convolve = Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]
ConvolutionKernel = Callable[[StateBatch], Convolve]
Scan = Callable[[ScanInputs], Tensor]
ScanKernel = Callable[[StateBatch], Scan]


class BlockKernel(NamedTuple):
    """Moves whole blocks of a cache tensor, by their ids. No call may write a block twice."""

    read: Callable[[Tensor, Sequence[int]], Tensor]  # a copy on the device, in the plain format
    write: Callable[[Tensor, Sequence[int], Tensor], None]  # the data may be on the host
    zero: Callable[[Tensor, Sequence[int]], None]

    def copy(self, blocks: Tensor, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copy blocks within a tensor. All are read before any is written."""
        self.write(blocks, destinations, self.read(blocks, sources))
