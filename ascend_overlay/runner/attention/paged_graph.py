"""Lets decode steps over full K and V be replayed, from a graph or from a trace.

Each token is a row of the decode kernel's batch, so a request may have several. A step's numbers
cross to the card as int32 columns, one a token: its slot, its context length, and then its blocks.
So the rows in use are the start of a graph's buffer, whatever the longest context is.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import BatchDescriptor

from ascend_overlay.devices.batch import Batch, UploadedBatch
from ascend_overlay.devices.cpu.attention import Scores, SparseDecode, scores_fit
from ascend_overlay.devices.kernels import MAX_REQUESTS, Attend, AttentionInputs
from ascend_overlay.devices.shapes import AttentionShape
from ascend_overlay.kv_cache.allocation import LayerCache
from ascend_overlay.math_utils import cdiv
from ascend_overlay.runner.attention.base import ExampleStep, GraphSupport
from ascend_overlay.runner.attention.paged_metadata import AttentionMetadata, PagedKernels
from ascend_overlay.runner.attention.phases import Phase

_SLOT, _CONTEXT_LEN, _FIRST_BLOCK = range(3)


class DecodeMetadata:
    """Takes the place of AttentionMetadata in a step whose numbers are all in tensors."""

    def __init__(
        self, slots: Tensor, attend_by_layer: dict[tuple[AttentionShape, bool], Attend]
    ) -> None:
        self._slots = slots
        self._attend = attend_by_layer

    def run(self, kernels: PagedKernels, inputs: AttentionInputs) -> None:
        kernels.write_cache(inputs.key, inputs.value, inputs.cache, self._slots)
        self._attend[kernels.key](inputs)


class PagedGraphSupport(GraphSupport[AttentionMetadata]):
    """Serves the layers of one KV cache group, while every context fits in every window."""

    def __init__(
        self, kernels: Sequence[PagedKernels], cache: LayerCache, decode_query_len: int
    ) -> None:
        self._kernels = list({each.key: each for each in kernels}.values())
        self._device = kernels[0].device
        self._block_size = kernels[0].shape.block_size
        self._window = min((x.shape.window for x in kernels if x.shape.window), default=None)
        self._keys = cache[0]
        self._decode_query_len = decode_query_len

    def num_decodes(self, metadata: AttentionMetadata) -> int | None:
        batch = metadata.batch
        if (batch.query_lens != self._decode_query_len).any() or batch.num_tokens > MAX_REQUESTS:
            return None
        return None if self._window and batch.context_lens.max() > self._window else len(batch)

    def max_rows(self, max_model_len: int) -> int:
        return _FIRST_BLOCK + cdiv(max_model_len, self._block_size)

    def build_for_capture(self, descriptor: BatchDescriptor) -> AttentionMetadata:
        ones = np.ones(descriptor.num_tokens, np.int32)
        table = np.zeros((descriptor.num_tokens, 1), np.int32)
        return AttentionMetadata(self._device, Batch(ones, ones, table, self._block_size), ones - 1)

    def build_example(
        self, num_tokens: int, num_blocks: int, max_model_len: int
    ) -> ExampleStep[AttentionMetadata]:
        """Take successive tokens of one text, so each reads what others wrote, across blocks."""
        size = self._block_size
        longest = min((num_blocks - 1) * size, max_model_len, self._window or max_model_len)
        end = min(max(size + num_tokens // 2 + 1, num_tokens), longest)
        positions = np.arange(max(end - num_tokens, 0), end, dtype=np.int32)
        block_ids = np.arange(cdiv(end, size), 0, -1, dtype=np.int32)
        table = np.tile(block_ids, (len(positions), 1))
        batch = Batch(np.ones_like(positions), positions + 1, table, size)
        metadata = AttentionMetadata(self._device, batch, batch.slots(positions[:, None]).ravel())
        return ExampleStep(metadata, positions, block_ids.tolist())

    def prepare_for_replay(self, metadata: AttentionMetadata, num_tokens: int) -> np.ndarray:
        """Pad with tokens in block 0, which vLLM gives to no request."""
        batch = metadata.batch.one_token_a_row()
        num_blocks = cdiv(int(batch.context_lens.max()), self._block_size)
        columns = np.zeros((_FIRST_BLOCK + num_blocks, num_tokens), np.int32)
        columns[_SLOT, : len(batch)] = metadata.slots
        columns[_CONTEXT_LEN] = 1
        columns[_CONTEXT_LEN, : len(batch)] = batch.context_lens
        columns[_FIRST_BLOCK:, : len(batch)] = batch.block_table[:, :num_blocks].T
        return columns

    def build_from_device(self, metadata: AttentionMetadata, columns: Tensor) -> DecodeMetadata:
        batch = metadata.batch.one_token_a_row()
        # Each in an allocation of its own, as the kernels had them when they were confirmed.
        table = columns.new_empty(len(batch), len(columns) - _FIRST_BLOCK)
        uploaded = UploadedBatch(
            **vars(batch),
            device_context_lens=columns[_CONTEXT_LEN].clone(),
            device_block_table=table.copy_(columns[_FIRST_BLOCK:].T),
        )
        attend = {each.key: each.by_phase[Phase.DECODE](uploaded) for each in self._kernels}
        return DecodeMetadata(columns[_SLOT].clone(), attend)

    @property
    def can_trace(self) -> bool:
        first, *others = self._kernels
        return not others and isinstance(first.by_phase[Phase.DECODE], SparseDecode)

    def prepare_for_trace(self, metadata: AttentionMetadata) -> tuple[Tensor, ...] | None:
        shape = self._kernels[0].shape
        batch = metadata.batch.one_token_a_row()
        if not scores_fit(shape, batch, self._keys):
            return None
        return torch.from_numpy(metadata.slots).long(), *Scores.of(shape, batch, self._keys)

    def build_from_trace(self, inputs: Sequence[Tensor]) -> DecodeMetadata:
        slots, *scores = inputs
        return DecodeMetadata(slots, {self._kernels[0].key: Scores(*scores).attend})
