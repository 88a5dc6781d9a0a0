"""What the runner asks a device to compute. T is tokens, H heads and D the head size."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ascend_overlay.devices.batch import Batch, StateBatch

Pair = tuple[Tensor, Tensor]

MAX_PREFILL_LEN = 2048  # bounds the square mask that a prefill kernel may need
MAX_REQUESTS = 2000  # in one batch; the lowest of any attention operator's limits


class QuantParams(NamedTuple):
    """An int8 q stands for (q - offset) * scale. Both are float32, for each channel or for all."""

    scale: Tensor
    offset: Tensor


class QuantWeight(NamedTuple):
    """Quantized weights. The last three are for a fixed range of inputs."""

    weight: Tensor  # int8 [outputs, inputs]
    scale: Tensor  # float32 [outputs]: what one unit of a sum of products is worth
    input_scale: Tensor | None = None
    input_offset: Tensor | None = None
    int_bias: Tensor | None = None  # int32, added to the sums

    def to(self, device: torch.device) -> "QuantWeight":
        weight, scale, *others = (x if x is None else x.to(device, copy=True) for x in self)
        return QuantWeight(weight, scale, *others)  # type: ignore[arg-type]


class AttentionInputs(NamedTuple):
    """One layer's tensors, each [T, H, D]. The cache, if any, already holds `key` and `value`."""

    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor
    cache: Sequence[Tensor]
    scale: float
    ranges: Sequence[QuantParams] = ()  # of K and V, if the cache is int8

    def take(self, tokens: slice) -> "AttentionInputs":
        query, key, value, out = (tensor[tokens] for tensor in self[:4])
        return AttentionInputs(query, key, value, out, self.cache, self.scale, self.ranges)


class MLAInputs(NamedTuple):
    """Attention whose keys are a latent and a rotated part, and whose values are that latent."""

    query: Tensor  # [T, H, rank]
    query_rope: Tensor
    cache: Sequence[Tensor]  # the latents, and the rotated parts
    scale: float
    selected: Tensor | None = None  # the positions that each token sees, from `select_tokens`
    latent_range: QuantParams | None = None  # if the latents are int8


class ScanInputs(NamedTuple):
    """For each token, state = exp(log_decay) * state + update x key, and state @ query comes out.

    The update is `value` or, by the delta rule, beta * (value - the decayed state @ key).
    """

    query: Tensor  # [T, key heads, key size]
    key: Tensor
    value: Tensor  # [T, value heads, value size]
    log_decay: Tensor  # [T, value heads], float32
    beta: Tensor | None
    states: Tensor  # the cache, updated in place

    def take(self, tokens: slice) -> "ScanInputs":
        query, key, value, log_decay = (tensor[tokens] for tensor in self[:4])
        beta = None if self.beta is None else self.beta[tokens]
        return ScanInputs(query, key, value, log_decay, beta, self.states)


# Each of these runs once a step, and returns what each layer calls.
Attend = Callable[[AttentionInputs], None]
AttentionKernel = Callable[[Batch], Attend]
AttendMLA = Callable[[MLAInputs], Tensor]
MLAKernel = Callable[[Batch], AttendMLA]
# (query [T, H, D], weights [T, H], cached keys) -> int32 [T, top_k], padded at the end with -1.
# A position scores the weighted sum of relu(query . key).
Select = Callable[[Tensor, Tensor, Tensor], Tensor]
SelectKernel = Callable[[Batch], Select]
# (x [T, C], weight [C, width], bias, cached last inputs [blocks, width - 1, C]), with SiLU after.
Convolve = Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]
ConvolutionKernel = Callable[[StateBatch], Convolve]
Scan = Callable[[ScanInputs], Tensor]
ScanKernel = Callable[[StateBatch], Scan]


class LinearKernel(NamedTuple):
    prepare: Callable[[Tensor], Tensor]  # lays a weight out for `apply`, once
    apply: Callable[[Tensor, Tensor, Tensor | None], Tensor]  # (x, prepared weight, bias)


class QuantKernel(NamedTuple):
    prepare: Callable[[QuantWeight], QuantWeight]
    # (x [T, inputs], prepared), or for experts (prepared, sorted rows, where each one's rows end)
    apply: Callable[..., Tensor]


class ExpertKernel(NamedTuple):
    prepare: Callable[[Tensor], Tensor]  # lays out a weight [experts, outputs, inputs], once
    # (x, gate and up, down, float32 shares [T, top_k], int32 experts [T, top_k]). An expert one
    # past the last is another worker's, and adds nothing.
    apply: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    restore: Callable[[Tensor], Tensor]  # undoes `prepare`, on a copy that is on the host


class BlockKernel(NamedTuple):
    """Whole blocks of a cache tensor, by their ids. No block may be written twice in one call."""

    read: Callable[[Tensor, Sequence[int]], Tensor]  # a copy on the device, in the plain format
    write: Callable[[Tensor, Sequence[int], Tensor], None]  # the data may be on the host
    zero: Callable[[Tensor, Sequence[int]], None]

    def copy(self, blocks: Tensor, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """All are read before any is written."""
        self.write(blocks, destinations, self.read(blocks, sources))


class Candidate(NamedTuple):
    """One way to compute a field of Kernels."""

    name: str
    kernel: Any
    documented: bool = True  # False for sizes on which the maker is silent: the trial decides


def _unconfirmed(*args: Any) -> NoReturn:
    raise RuntimeError(
        "this kernel was not confirmed, as no layer of the model was seen to need it"
    )


class Kernels(NamedTuple):
    linear: LinearKernel
    # (x, weight, epsilon)
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    # (x, residual, weight, epsilon) -> (the sum normed, the sum)
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], Pair]
    # silu(first half) * second half
    swiglu: Callable[[Tensor], Tensor]
    # (query, key, cos, sin), the last two [T, D]. Pairs the halves. May overwrite query and key.
    rotary: Callable[[Tensor, Tensor, Tensor, Tensor], Pair]
    # [T, N] -> [T, 1], each row's largest magnitude. It is not finite if the row is not.
    row_max_abs: Callable[[Tensor], Tensor] = _unconfirmed
    experts: ExpertKernel = ExpertKernel(_unconfirmed, _unconfirmed, _unconfirmed)
    static_linear: QuantKernel = QuantKernel(_unconfirmed, _unconfirmed)
    dynamic_linear: QuantKernel = QuantKernel(_unconfirmed, _unconfirmed)
    weight_only_linear: QuantKernel = QuantKernel(_unconfirmed, _unconfirmed)
    int4_linear: QuantKernel = QuantKernel(_unconfirmed, _unconfirmed)
    dynamic_experts: QuantKernel = QuantKernel(_unconfirmed, _unconfirmed)

    blocks: BlockKernel = BlockKernel(_unconfirmed, _unconfirmed, _unconfirmed)
    # (key, value, cache, int32 slots on the device)
    write_cache: Callable[[Tensor, Tensor, Sequence[Tensor], Tensor], None] = _unconfirmed
    decode: AttentionKernel = _unconfirmed  # one query token a request
    # Nothing cached before, and at most MAX_PREFILL_LEN tokens a request.
    prefill: AttentionKernel = _unconfirmed
    # The same at any length. A device that has none takes such prompts as chunks.
    long_prefill: AttentionKernel | None = None
    chunked_prefill: AttentionKernel = _unconfirmed  # any batch
    windowed: AttentionKernel = _unconfirmed  # any batch that has a window
    int8_attention: AttentionKernel = _unconfirmed  # any batch, over an int8 cache
    bidirectional: AttentionKernel = _unconfirmed  # a packed batch, with no cache

    latent_decode: MLAKernel = _unconfirmed
    expanded_prefill: AttentionKernel = _unconfirmed  # as `prefill`, on a packed batch
    latent_prefill: MLAKernel = _unconfirmed  # any batch
    select_tokens: SelectKernel = _unconfirmed
    sparse_attention: MLAKernel = _unconfirmed  # any batch
    int8_latent_attention: MLAKernel = _unconfirmed  # any batch, dense or sparse

    convolve: ConvolutionKernel = _unconfirmed
    scan_decode: ScanKernel = _unconfirmed  # one token a request
    scan_prefill: ScanKernel = _unconfirmed  # any batch
