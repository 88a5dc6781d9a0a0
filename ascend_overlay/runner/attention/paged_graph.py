"""Lets decode steps over full K and V be replayed, from a graph or from a trace."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.cpu.attention import Scores, SparseDecode, scores_fit
from ascend_overlay.devices.kernels import Attend, AttentionInputs
from ascend_overlay.devices.native.gathered_decode import MAX_GRAPH_REQUESTS, GatheredDecode
from ascend_overlay.kv_cache.allocation import LayerCache
from ascend_overlay.runner.attention.base import Columns, GraphSupport
from ascend_overlay.runner.attention.decode_rows import DecodeRows, count_as_decodes
from ascend_overlay.runner.attention.paged_metadata import AttentionMetadata, PagedKernels


class DecodeMetadata:
    """Takes the place of AttentionMetadata in a step whose numbers are all in tensors."""

    def __init__(self, slots: Tensor, attend_by_layer: dict[Hashable, Attend]) -> None:
        self.device_slots = slots
        self._attend = attend_by_layer

    def run(self, kernels: PagedKernels, inputs: AttentionInputs) -> None:
        kernels.write(inputs, self.device_slots)
        self._attend[kernels.key](inputs)


class PagedGraphSupport(GraphSupport[AttentionMetadata]):
    """Serves the layers of one KV cache group, whose windows may differ."""

    def __init__(
        self, kernels: Sequence[PagedKernels], cache: LayerCache, decode_query_len: int
    ) -> None:
        self._kernels = list({each.key: each for each in kernels}.values())
        windows = [each.decode.window for each in self._kernels]
        self._rows = DecodeRows(kernels[0].shape.block_size, windows)
        self._keys = cache[0]
        self._decode_query_len = decode_query_len
        if any(isinstance(each.decode.kernel, GatheredDecode) for each in kernels):
            self.max_requests = MAX_GRAPH_REQUESTS

    def num_decodes(self, metadata: AttentionMetadata) -> int | None:
        batch = metadata.batch
        is_taken = all(each.decode.takes(batch) for each in self._kernels)
        return count_as_decodes(batch, self._decode_query_len) if is_taken else None

    def max_rows(self, max_model_len: int) -> int:
        return self._rows.max_rows(max_model_len)

    def prepare_for_replay(self, metadata: AttentionMetadata, num_tokens: int) -> np.ndarray:
        return self._rows.pack(metadata.batch, metadata.slots, num_tokens)

    def build_from_columns(self, columns: Columns) -> DecodeMetadata:
        slots, batches = self._rows.unpack(columns)
        pairs = zip(self._kernels, batches, strict=True)
        return DecodeMetadata(slots, {each.key: each.decode.kernel(x) for each, x in pairs})

    @property
    def can_trace(self) -> bool:
        first, *others = self._kernels
        return not others and isinstance(first.decode.kernel, SparseDecode)

    def prepare_for_trace(self, metadata: AttentionMetadata) -> tuple[Tensor, ...] | None:
        shape = self._kernels[0].shape
        batch = metadata.batch.one_token_a_row()
        if not scores_fit(shape, batch, self._keys):
            return None
        return torch.from_numpy(metadata.slots).long(), *Scores.of(shape, batch, self._keys)

    def build_from_trace(self, inputs: Sequence[Tensor]) -> DecodeMetadata:
        slots, *scores = inputs
        return DecodeMetadata(slots, {self._kernels[0].key: Scores(*scores).attend})
