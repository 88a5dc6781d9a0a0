"""Defines the backend of recurrent layers, whose cache is one state for each request."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.cpu.input_batch import InputBatch

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.kernels import Convolve, Scan, ScanInputs
from ascend_overlay.devices.mamba_batch import NULL_BLOCK, StateBatch
from ascend_overlay.devices.native.blocks import NATIVE_BLOCKS
from ascend_overlay.devices.native.mamba import joined
from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.ops import mamba as ops
from ascend_overlay.devices.shapes import MambaShape
from ascend_overlay.kv_cache.block_layout import BlockRows
from ascend_overlay.kv_cache.layout import Layout, State
from ascend_overlay.runner.attention.base import (
    Columns,
    GraphSupport,
    MetadataBuilder,
    OverlayBackend,
)
from ascend_overlay.runner.attention.state_columns import state_columns, token_columns

_PROFILED_BLOCKS = 16  # the A2's decode takes no more tokens in a call than the cache has blocks


class MambaKernels:
    """Holds the kernels of one recurrent layer."""

    blocks = NATIVE_BLOCKS  # states are in the plain format on every device

    def __init__(self, resolver: Resolver, shape: MambaShape) -> None:
        self.device = resolver.device
        self.key = self.shape = shape
        self.convolve = resolver.resolve(ops.CONVOLVE, shape)
        self.scan_decode = resolver.resolve(ops.SCAN_DECODE, shape)
        self.scan_prefill = resolver.resolve(ops.SCAN_PREFILL, shape)

    def profile(self, batch: Batch) -> None:
        blocks = batch.block_table[:, 0]
        self._profile(StateBatch(batch.query_lens, blocks, blocks))

    def profile_decodes(self, num_reqs: int, query_len: int) -> None:
        """Run requests that each have a token and its drafts, for which they read one state."""
        blocks = np.zeros((num_reqs, query_len), np.int32)
        self._profile(StateBatch(np.full(num_reqs, query_len), blocks[:, 0], blocks))

    def _profile(self, batch: StateBatch) -> None:
        shape, num_tokens, metadata = self.shape, int(batch.query_lens.sum()), MambaMetadata(batch)
        zeros = partial(torch.zeros, dtype=torch.float32, device=self.device.torch_device)
        channels = 2 * shape.key_heads * shape.key_size + shape.value_heads * shape.value_size
        metadata.convolver(self)(
            zeros(num_tokens, channels, dtype=shape.dtype),
            zeros(shape.conv_width, channels),
            None,
            zeros(1, shape.conv_width - 1, channels, dtype=shape.dtype),
        )
        key = zeros(num_tokens, shape.key_heads, shape.key_size)
        gate = zeros(num_tokens, shape.value_heads)
        state = shape.value_heads, shape.value_size, shape.key_size
        inputs = ScanInputs(
            query=key,
            key=key,
            value=zeros(num_tokens, shape.value_heads, shape.value_size),
            log_decay=gate,
            beta=gate if shape.delta_rule else None,
            states=zeros(_PROFILED_BLOCKS, *state, dtype=shape.state_dtype),
        )
        metadata.scan(self, inputs)


class MambaMetadata:
    """Holds where each request's state is, and what each distinct layer's kernels have prepared."""

    def __init__(self, batch: StateBatch, token_blocks: np.ndarray | None = None) -> None:
        self.batch = batch
        # [requests, 1 + drafts]: where the state goes after each token, unless a request has more.
        self.token_blocks = batch.blocks.reshape(len(batch), -1)
        if token_blocks is not None:
            self.token_blocks = token_blocks
        self._convolvers: dict[MambaShape, Convolve] = {}
        self._scans: dict[MambaShape, Scan] = {}

    def convolver(self, kernels: MambaKernels) -> Convolve:
        """Return the function that convolves this step's tokens for a layer."""
        self._prepare(kernels)
        return self._convolvers[kernels.key]

    def scan(self, kernels: MambaKernels, inputs: ScanInputs) -> Tensor:
        """Advance one layer's states over this step's tokens."""
        self._prepare(kernels)
        return self._scans[kernels.key](inputs)

    def _prepare(self, kernels: MambaKernels) -> None:
        """Prepare both at once, as the first copy to a busy card waits for it."""
        if kernels.key in self._scans:
            return
        parts = list(self._parts())
        if any(part.blocks.size > len(part) for _, part, _ in parts):
            convolvers = [(tokens, kernels.convolve(part)) for tokens, part, _ in parts]
        else:  # only last states are kept, which one call does for any lengths
            convolvers = [(slice(None), kernels.convolve(self.batch))]
        self._convolvers[kernels.key] = _joined_convolvers(convolvers)
        self._scans[kernels.key] = joined(
            [
                (tokens, (kernels.scan_decode if is_decode else kernels.scan_prefill)(part))
                for tokens, part, is_decode in parts
            ]
        )

    def _parts(self) -> Iterator[tuple[slice, StateBatch, bool]]:
        """Yield each run of decodes of one length, or of prefills: its tokens, and which it is."""
        most, first_token = self.token_blocks.shape[1], 0
        lengths = np.minimum(self.batch.query_lens, most + 1)
        changes = (np.flatnonzero(np.diff(lengths)) + 1).tolist()
        for start, stop in pairwise([0, *changes, len(lengths)]):
            part, length = self.batch.take(slice(start, stop)), int(lengths[start])
            if length <= most:
                part = replace(part, blocks=self.token_blocks[start:stop, :length])
            tokens = slice(first_token, first_token + int(part.query_lens.sum()))
            yield tokens, part, length <= most
            first_token = tokens.stop


def _joined_convolvers(parts: list[tuple[slice, Convolve]]) -> Convolve:
    if len(parts) == 1:
        return parts[0][1]
    return lambda x, *others: torch.cat([run(x[tokens], *others) for tokens, run in parts])


class MambaLayer(KernelUser):
    """Gives one of vLLM's recurrent layers our backend. It comes first among the bases."""

    conv1d: Any
    tp_size: int
    kv_cache: tuple[Tensor, ...]
    kernels: MambaKernels

    @abstractmethod
    def shape(self) -> MambaShape:
        """Return the layer's sizes on this worker."""

    @abstractmethod
    def convolved_heads(self) -> list[tuple[int, int]]:
        """Return the convolution's channels, as (the whole model's heads, their size)."""

    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        self.kernels = MambaKernels(resolver, self.shape())
        # Not a parameter or a buffer, so that checksums and saved weights stay vLLM's.
        self._taps = self.conv1d.weight.data.flatten(1).T.float().contiguous()

    def get_attn_backend(self) -> type["MambaBackend"]:
        return MambaBackend

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        """Keep the convolution's state as it is without drafts, as each token has a block."""
        self.num_spec = 0  # by which vLLM would widen it
        return super().get_state_shape()  # type: ignore[misc]

    def get_cache_checkpoint_alignment(self) -> None:
        """Disable checkpoints within a step, so that the scheduler ends steps on blocks."""

    def get_kv_cache_spec(self, vllm_config: VllmConfig) -> MambaSpec:
        """Disable them in the spec too, or a prefix hit could read a state that nobody wrote."""
        spec = super().get_kv_cache_spec(vllm_config)  # type: ignore[misc]
        return replace(spec, num_prefill_checkpoint_blocks=0, prefill_checkpoint_alignment=None)

    def convolved(self, metadata: MambaMetadata, x: Tensor) -> Tensor:
        """Convolve a step's tokens, and cache each request's last ones."""
        cached = self.kv_cache[0].mT if is_conv_state_dim_first() else self.kv_cache[0]
        convolve = metadata.convolver(self.kernels)
        return convolve(x, self._taps, self.conv1d.bias, cached)


class MambaGraphSupport(GraphSupport[MambaMetadata]):
    """Gives a graph two rows: the block of each request's state before the step, and after a token.

    So the same launches serve a request that is new, leaves a checkpoint behind, or rolls back.
    """

    _SMALL_BATCH = 16  # up to which an eager step's launches are taken to cost more than padding

    def __init__(self, query_len: int = 1) -> None:
        self._query_len = query_len

    def num_decodes(self, metadata: MambaMetadata) -> int | None:
        return len(metadata.batch) if (metadata.batch.query_lens == self._query_len).all() else None

    def max_rows(self, max_model_len: int) -> int:
        return 2

    def prepare_for_replay(self, metadata: MambaMetadata, num_tokens: int) -> np.ndarray:
        blocks = metadata.token_blocks[:, : self._query_len].ravel()
        rows = np.full((2, num_tokens), NULL_BLOCK, np.int32)
        rows[:, : len(blocks)] = metadata.batch.sources.repeat(self._query_len), blocks
        return rows

    def build_from_columns(self, columns: Columns) -> MambaMetadata:
        (sources, blocks), table = columns.rows(slice(2))
        length = self._query_len
        if length > 1:
            table = torch.cat((table[:1, ::length], table[1].view(-1, length).T))
        sources, blocks = sources[::length], blocks.reshape(-1, length)
        return MambaMetadata(StateBatch(np.full_like(sources, length), sources, blocks, table))

    def is_worth_padding(self, num_reqs: int, size: int) -> bool:
        # Padding costs attention one token, but these layers as much as a request does.
        return size <= max(2 * num_reqs, self._SMALL_BATCH)


class MambaMetadataBuilder(MetadataBuilder):
    layer_kind = "recurrent layers"
    # For the step that is to be built: where each request's last step ended, rejected drafts
    # included, and whether this one is padded. None for a made-up step.
    _noted: tuple[np.ndarray, np.ndarray] | None = None

    @cached_property
    def _ends(self) -> np.ndarray:
        """Hold where each request's last step ended, by its slot."""
        return np.zeros(self.vllm_config.scheduler_config.max_num_seqs, np.int32)

    def graph_support(self) -> GraphSupport | str:
        return MambaGraphSupport(self.decode_query_len)

    def note_requests(self, batch: InputBatch) -> None:
        if self.decode_query_len == 1:
            return
        slots, ends, is_prefill = (
            batch.idx_mapping_np,
            batch.seq_lens.numpy(),
            batch.is_prefilling_np,
        )
        starts = ends - batch.num_scheduled_tokens
        is_padded = is_prefill & (ends > batch.prefill_len_np)
        self._noted = np.where(is_prefill, starts, self._ends[slots]), is_padded
        self._ends[slots] = np.where(is_padded, batch.prefill_len_np, ends)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> MambaMetadata:
        batch = self.batch(common_attn_metadata)
        ends, size, table = batch.context_lens, batch.block_size, batch.block_table
        starts, rows = ends - batch.query_lens, np.arange(len(batch))
        sources, blocks = table[rows, np.maximum(np.stack((starts, ends)) - 1, 0) // size]
        token_blocks = None
        if self.decode_query_len > 1:
            last_ends, is_padded = self._noted or (starts, np.zeros(len(batch), bool))
            self._noted = None
            sources = table[rows, state_columns(starts, last_ends, size)]
            is_decode = batch.query_lens <= self.decode_query_len
            firsts = np.where(is_decode, starts, ends - 1)
            columns = token_columns(firsts, ends, is_padded, self.decode_query_len, size)
            token_blocks = table[rows[:, None], columns]
        sources[starts <= 0] = NULL_BLOCK
        return MambaMetadata(StateBatch(batch.query_lens, sources, blocks), token_blocks)


class MambaBackend(OverlayBackend):
    spec_type = MambaSpec

    @classmethod
    def is_ssm(cls) -> bool:
        return True

    @staticmethod
    def get_builder_cls() -> type[MambaMetadataBuilder]:
        return MambaMetadataBuilder

    @staticmethod
    def kernels_of(layer: nn.Module) -> MambaKernels:
        assert isinstance(layer, MambaLayer)
        return layer.kernels

    @staticmethod
    def cache_layout(config: VllmConfig, name: str, spec: MambaSpec) -> Layout:
        return tuple(map(State, spec.shapes, spec.dtypes))

    @staticmethod
    def block_rows(config: VllmConfig, layer: nn.Module, layout: Layout) -> list[BlockRows]:
        assert isinstance(layer, MambaLayer)
        shape = layer.shape()
        cached_tokens = shape.conv_width - 1
        rows, repeats = (1, cached_tokens) if is_conv_state_dim_first() else (cached_tokens, 1)
        channels = [(heads, size * repeats) for heads, size in layer.convolved_heads()]
        heads = shape.value_heads * layer.tp_size, shape.value_size * shape.key_size
        return [BlockRows("rows", rows, channels), BlockRows("rows", 1, [heads])]
