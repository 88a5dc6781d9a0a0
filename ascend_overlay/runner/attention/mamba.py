"""Defines the backend of recurrent layers, whose cache is one state for each request."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MambaSpec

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
from ascend_overlay.runner.attention.phases import count_decodes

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
        shape, num_tokens = self.shape, batch.num_tokens
        zeros = partial(torch.zeros, dtype=torch.float32, device=self.device.torch_device)
        blocks = batch.block_table[:, 0]
        metadata = MambaMetadata(StateBatch(batch.query_lens, blocks, blocks))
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

    def __init__(self, batch: StateBatch) -> None:
        self.batch = batch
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
        self._convolvers[kernels.key] = kernels.convolve(self.batch)
        # A request with several tokens takes the prefill kernel, drafts or not. As the others have
        # one each, these slices fit tokens and requests alike.
        num_decodes = count_decodes(self.batch.query_lens)
        parts = (
            (slice(0, num_decodes), kernels.scan_decode),
            (slice(num_decodes, None), kernels.scan_prefill),
        )
        self._scans[kernels.key] = joined(
            [(part, kernel(some)) for part, kernel in parts if len(some := self.batch.take(part))]
        )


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
    """Gives a graph two rows: the block of each request's state before the step, and after it.

    So the same launches serve a request that is new, or that leaves a checkpoint behind.
    """

    _SMALL_BATCH = 16  # up to which an eager step's launches are taken to cost more than padding

    def num_decodes(self, metadata: MambaMetadata) -> int | None:
        return len(metadata.batch) if (metadata.batch.query_lens == 1).all() else None

    def max_rows(self, max_model_len: int) -> int:
        return 2

    def prepare_for_replay(self, metadata: MambaMetadata, num_tokens: int) -> np.ndarray:
        rows = np.full((2, num_tokens), NULL_BLOCK, np.int32)
        rows[:, : len(metadata.batch)] = metadata.batch.sources, metadata.batch.blocks
        return rows

    def build_from_columns(self, columns: Columns) -> MambaMetadata:
        (sources, blocks), on_device = columns.rows(slice(2))
        return MambaMetadata(StateBatch(np.ones_like(blocks), sources, blocks, on_device))

    def is_worth_padding(self, num_reqs: int, size: int) -> bool:
        # Padding costs attention one token, but these layers as much as a request does.
        return size <= max(2 * num_reqs, self._SMALL_BATCH)


class MambaMetadataBuilder(MetadataBuilder):
    layer_kind = "recurrent layers"

    def graph_support(self) -> GraphSupport | str:
        return MambaGraphSupport() if self.decode_query_len == 1 else "drafts in recurrent layers"

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> MambaMetadata:
        batch = self.batch(common_attn_metadata)
        # A state is in the block of its last token. So with prefix caching it moves on at each
        # block boundary, and leaves a checkpoint behind.
        cached = batch.context_lens - batch.query_lens
        last_tokens = np.maximum(np.stack((cached, batch.context_lens)) - 1, 0)
        sources, blocks = batch.block_table[np.arange(len(batch)), last_tokens // batch.block_size]
        sources[cached <= 0] = NULL_BLOCK
        return MambaMetadata(StateBatch(batch.query_lens, sources, blocks))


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
