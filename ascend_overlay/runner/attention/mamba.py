"""Defines the backend of recurrent layers, whose cache is one state for each request."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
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
from vllm.v1.worker.cpu.input_batch import InputBatch

from ascend_overlay.devices.batch import Batch, StateBatch
from ascend_overlay.devices.kernels import Convolve, Scan, ScanInputs
from ascend_overlay.devices.native.blocks import NATIVE_BLOCKS
from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.ops import mamba as ops
from ascend_overlay.devices.shapes import MambaShape
from ascend_overlay.kv_cache.allocation import StateCache, copy_blocks, zero_blocks
from ascend_overlay.kv_cache.block_layout import BlockRows
from ascend_overlay.kv_cache.layout import Layout, State
from ascend_overlay.runner.attention.base import MetadataBuilder, OverlayBackend
from ascend_overlay.runner.attention.phases import count_decodes
from ascend_overlay.version_gates.adapter import specs_of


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
        metadata = MambaMetadata(StateBatch(batch.query_lens, batch.block_table[:, 0]))
        channels = 2 * shape.key_heads * shape.key_size + shape.value_heads * shape.value_size
        metadata.convolver(self)(
            zeros(num_tokens, channels, dtype=shape.dtype),
            zeros(channels, shape.conv_width, dtype=shape.dtype),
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
            states=zeros(1, *state, dtype=shape.state_dtype),
        )
        metadata.scan(self, inputs)


class MambaMetadata:
    """Holds where each request's state is, and what each distinct layer's kernels have prepared."""

    def __init__(self, batch: StateBatch) -> None:
        self._batch = batch
        self._convolvers: dict[MambaShape, Convolve] = {}
        self._scans: dict[MambaShape, list[tuple[slice, Scan]]] = {}

    def convolver(self, kernels: MambaKernels) -> Convolve:
        """Return the function that convolves this step's tokens for a layer."""
        self._prepare(kernels)
        return self._convolvers[kernels.key]

    def scan(self, kernels: MambaKernels, inputs: ScanInputs) -> Tensor:
        """Advance one layer's states over this step's tokens."""
        self._prepare(kernels)
        return torch.cat([scan(inputs.take(tokens)) for tokens, scan in self._scans[kernels.key]])

    def _prepare(self, kernels: MambaKernels) -> None:
        """Prepare both at once, as the first copy to a busy card waits for it."""
        if kernels.key in self._scans:
            return
        self._convolvers[kernels.key] = kernels.convolve(self._batch)
        # A request with several tokens takes the prefill kernel, drafts or not. As the others have
        # one each, these slices fit tokens and requests alike.
        num_decodes = count_decodes(self._batch.query_lens)
        parts = (
            (slice(0, num_decodes), kernels.scan_decode),
            (slice(num_decodes, None), kernels.scan_prefill),
        )
        self._scans[kernels.key] = [
            (part, kernel(requests))
            for part, kernel in parts
            if len(requests := self._batch.take(part))
        ]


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
        return convolve(x, self.conv1d.weight.flatten(1), self.conv1d.bias, cached)


class MambaMetadataBuilder(MetadataBuilder):
    layer_kind = "recurrent layers"

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> MambaMetadata:
        batch = self.batch(common_attn_metadata)
        blocks = _state_blocks(batch.block_table, batch.context_lens, batch.block_size)
        return MambaMetadata(StateBatch(batch.query_lens, blocks))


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


def carry_states(
    layers: Mapping[str, Any],
    groups: Iterable[Any],
    block_tables: Iterable[Tensor],
    batch: InputBatch,
) -> None:
    """Put each request's state where this step will update it, or zeros for a new request.

    With prefix caching, a state moves on at each block boundary and leaves a checkpoint behind.
    """
    after = batch.seq_lens.numpy()
    before = after - batch.num_scheduled_tokens
    for group, table in zip(groups, block_tables, strict=True):
        specs = specs_of(group)
        caches = [layers[name].kv_cache for name in specs]
        if not caches or not isinstance(caches[0], StateCache):
            continue
        size = next(iter(specs.values())).block_size
        old, new = (_state_blocks(table.numpy(), lengths, size) for lengths in (before, after))
        copy_blocks(caches, np.stack((old, new), 1)[(before > 0) & (old != new)].tolist())
        zero_blocks(caches, new[before == 0].tolist())


def _state_blocks(table: np.ndarray, num_tokens: np.ndarray, block_size: int) -> np.ndarray:
    """Return the block that holds each state after so many tokens, which is the last token's."""
    return table[np.arange(len(num_tokens)), (num_tokens - 1).clip(min=0) // block_size]
