"""Defines the sizes for which a layer asks for an operator, as one worker holds the layer."""

from enum import StrEnum
from typing import NamedTuple

import torch


class Scheme(StrEnum):
    """Says how a matrix is quantized. Each value is the role of the operator that serves it."""

    FLOAT = "linear"
    STATIC = "static_linear"  # int8, and inputs in a fixed range
    DYNAMIC = "dynamic_linear"  # int8, and each token's inputs in a range of its own
    WEIGHT_ONLY = "weight_only_linear"
    INT4 = "int4_linear"  # as DYNAMIC, with two rows of weights in one of bytes
    DYNAMIC_EXPERTS = "dynamic_experts"
    # These have a scale and an offset for each output and each group of inputs.
    W4A16 = "w4a16_linear"
    W8A16_BY_GROUP = "w8a16_by_group_linear"
    W4A8_BY_GROUP = "w4a8_by_group_experts"  # as W4A16, where no operator takes int8 inputs

    @property
    def is_int4(self) -> bool:
        return self in (Scheme.INT4, Scheme.W4A16, Scheme.W4A8_BY_GROUP)

    @property
    def has_groups(self) -> bool:
        return self in (Scheme.W4A16, Scheme.W8A16_BY_GROUP, Scheme.W4A8_BY_GROUP)


class RowShape(NamedTuple):
    """Describes an operator's input rows: those of a linear layer or a norm."""

    dtype: torch.dtype
    width: int


class GroupRowShape(NamedTuple):
    """Describes the input rows of a matrix that has a scale for each group of inputs."""

    dtype: torch.dtype
    width: int
    group_size: int  # a multiple of 32 that divides the width, or the whole width


class Page(NamedTuple):
    """Describes one block of one cache tensor that holds a row for each token."""

    block_size: int
    num_kv_heads: int
    head_size: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.block_size * self.num_kv_heads * self.head_size * self.dtype.itemsize


class AttentionShape(NamedTuple):
    """Describes attention over full K and V."""

    dtype: torch.dtype
    num_heads: int
    num_kv_heads: int
    head_size: int
    block_size: int = 0  # 0 if there is no cache
    window: int | None = None
    soft_cap: float | None = None  # each score s becomes soft_cap * tanh(s / soft_cap)
    has_sinks: bool = False  # each head's softmax has one more score, which has no value

    @property
    def has_plain_softmax(self) -> bool:
        return not (self.soft_cap or self.has_sinks)

    @property
    def page(self) -> Page:
        return Page(self.block_size, self.num_kv_heads, self.head_size, self.dtype)


class Activation(NamedTuple):
    """Says how an expert joins its gate and up projections. The defaults are plain SwiGLU.

    With a limit it gives g * sigmoid(alpha * g) * (u + beta), for g at most the limit and u within
    it.
    """

    function: str = "silu"  # or "gelu", or "gelu_tanh", which take no limit
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0
    interleaved: bool = False  # the columns of gate and up alternate; only with a limit


SILU = Activation()
GPT_OSS_SWIGLU = Activation(limit=7.0, alpha=1.702, beta=1.0, interleaved=True)


class MoEShape(NamedTuple):
    """Describes the routed experts of one layer."""

    dtype: torch.dtype
    hidden_size: int
    num_experts: int  # on this worker
    top_k: int
    intermediate_size: int
    use_ep: bool = False  # other workers have other experts
    activation: Activation = SILU
    has_bias: bool = False


class MLAShape(NamedTuple):
    """Describes MLA over its compressed cache, which keeps one row a token for all heads."""

    dtype: torch.dtype
    num_heads: int
    rank: int  # of the latent
    rope_size: int
    nope_size: int  # of a query head's part that is not rotated
    block_size: int
    top_k: int = 0  # how many tokens an indexer selects, or 0 if all are seen
    value_size: int = 128
    int8_cache: bool = False  # for the latents alone

    @property
    def pages(self) -> tuple[Page, Page]:
        """The pages of the latents, and of the keys' rotated parts."""
        latents = Page(self.block_size, 1, self.rank, torch.int8 if self.int8_cache else self.dtype)
        return latents, Page(self.block_size, 1, self.rope_size, self.dtype)

    @property
    def expanded(self) -> AttentionShape:
        """The same attention with a K and a V for each head, and no cache."""
        heads = self.num_heads
        return AttentionShape(self.dtype, heads, heads, self.nope_size + self.rope_size)


class IndexerShape(NamedTuple):
    """Describes the indexer of sparse MLA."""

    dtype: torch.dtype
    num_heads: int
    head_size: int
    top_k: int
    block_size: int

    @property
    def page(self) -> Page:
        return Page(self.block_size, 1, self.head_size, self.dtype)


class MambaShape(NamedTuple):
    """Describes a Mamba 2 or gated delta layer. A state is [value_heads, value_size, key_size]."""

    dtype: torch.dtype
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int
    delta_rule: bool  # else Mamba 2's plain sum
    state_dtype: torch.dtype
    max_beta: float = 1.0  # of the delta rule's strength


class SampleModel(NamedTuple):
    """Holds the sizes of one of `selftest`'s models, from which each operator takes its shape."""

    hidden_size: int
    intermediate_size: int
    attention: AttentionShape
    int8_cache: bool = False
    quantized: bool = False
    encoder: AttentionShape | None = None
    moe: MoEShape | None = None
    mla: MLAShape | None = None  # in place of attention over cached K and V
    indexer: IndexerShape | None = None
    mamba: MambaShape | None = None

    @property
    def hidden(self) -> RowShape:
        return RowShape(self.attention.dtype, self.hidden_size)

    @property
    def paged(self) -> AttentionShape | None:
        """Its attention over cached K and V, with no window."""
        return None if self.mla else self.attention._replace(window=None)
