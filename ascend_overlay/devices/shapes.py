"""The sizes that decide which kernels can serve a model, as one worker holds it."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import torch


class Scheme(StrEnum):
    """How a matrix is quantized. Each value is the field of Kernels that serves it."""

    FLOAT = "linear"
    STATIC = "static_linear"  # int8, and inputs in a fixed range
    DYNAMIC = "dynamic_linear"  # int8, and each token's inputs in a range of its own
    WEIGHT_ONLY = "weight_only_linear"
    INT4 = "int4_linear"  # as DYNAMIC, with two rows of weights in one of bytes
    DYNAMIC_EXPERTS = "dynamic_experts"


class Page(NamedTuple):
    """One block of one cache tensor that holds a row for each token."""

    block_size: int
    num_kv_heads: int
    head_size: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.block_size * self.num_kv_heads * self.head_size * self.dtype.itemsize


class ExpertShape(NamedTuple):
    experts: int  # on this worker
    top_k: int
    width: int
    use_ep: bool = False  # expert parallelism


class MLAShape(NamedTuple):
    """MLA's compressed cache: what one token keeps, for all heads together."""

    rank: int
    rope_size: int


class IndexerShape(NamedTuple):
    heads: int
    head_size: int
    top_k: int


class MambaShape(NamedTuple):
    """A state is [value_heads, value_size, key_size], and the convolution's last inputs."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int
    delta_rule: bool  # else Mamba 2's plain sum
    state_dtype: torch.dtype


class EncoderShape(NamedTuple):
    heads: int
    head_size: int


@dataclass(frozen=True)
class ModelShape:
    dtype: torch.dtype
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    block_size: int

    # What kinds of layer the model has.
    paged: bool = True  # causal attention over cached K and V
    window: int | None = None
    encoder: EncoderShape | None = None
    experts: ExpertShape | None = None
    latent: MLAShape | None = None
    indexer: IndexerShape | None = None
    recurrent: MambaShape | None = None
    schemes: frozenset[Scheme] = frozenset()
    int8_cache: bool = False

    @property
    def page(self) -> Page:
        return Page(self.block_size, self.num_kv_heads, self.head_size, self.dtype)

    def shared_page(self, size: int) -> Page:
        """For a row that all heads read."""
        return Page(self.block_size, 1, size, self.dtype)
