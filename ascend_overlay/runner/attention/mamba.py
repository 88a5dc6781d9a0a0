"""One step of recurrent layers: where each request's state is, and which kernel moves it on."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from ascend_overlay.devices.batch import StateBatch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Scan, ScanInputs
from ascend_overlay.devices.selection import current_device
from ascend_overlay.kv_cache.allocation import StateCache, copy_blocks, zero_blocks
from ascend_overlay.runner.attention.base import MetadataBuilder, OverlayBackend
from ascend_overlay.runner.attention.paged_metadata import count_decodes
from ascend_overlay.version_gates.adapter import specs_of


class MambaMetadata:
    def __init__(self, device: Device, batch: StateBatch) -> None:
        kernels, decodes = device.kernels, count_decodes(batch.query_lens)
        self.convolve = kernels.convolve(batch)
        self._parts: list[tuple[slice, Scan]] = [
            (part, kernel(requests))
            # As a decode has one token, these slices fit tokens and requests alike.
            for part, kernel in (
                (slice(0, decodes), kernels.scan_decode),
                (slice(decodes, None), kernels.scan_prefill),
            )
            if len(requests := batch.take(part))
        ]

    def scan(self, inputs: ScanInputs) -> Tensor:
        return torch.cat([scan(inputs.take(tokens)) for tokens, scan in self._parts])


class MambaMetadataBuilder(MetadataBuilder):
    def build(
        self, common_prefix_len: int, host: CommonAttentionMetadata, fast_build: bool = False
    ) -> MambaMetadata:
        batch = self.batch(host)
        blocks = _state_blocks(batch.block_table, batch.context_lens, batch.block_size)
        return MambaMetadata(current_device(), StateBatch(batch.query_lens, blocks))


class MambaBackend(OverlayBackend):
    @classmethod
    def is_ssm(cls) -> bool:
        return True

    @staticmethod
    def get_builder_cls() -> type[MambaMetadataBuilder]:
        return MambaMetadataBuilder


def carry_states(
    layers: dict[str, Any], groups: Iterable[Any], block_tables: Iterable[Tensor], batch: Any
) -> None:
    """Put each request's state where this step will update it, or zeros for a new request.

    With prefix caching, a state moves on at each block boundary and leaves a checkpoint behind.
    """
    device, after = current_device(), batch.seq_lens.numpy()
    before = after - batch.num_scheduled_tokens
    for group, table in zip(groups, block_tables, strict=True):
        specs = specs_of(group)
        caches = [layers[name].kv_cache for name in specs]
        if not caches or not isinstance(caches[0], StateCache):
            continue
        size = next(iter(specs.values())).block_size
        old, new = (_state_blocks(table.numpy(), lengths, size) for lengths in (before, after))
        moves = np.stack((old, new), 1)[(before > 0) & (old != new)]
        copy_blocks(device, caches, moves.tolist())
        zero_blocks(device, caches, new[before == 0].tolist())


def _state_blocks(table: np.ndarray, tokens: np.ndarray, block_size: int) -> np.ndarray:
    """The state after so many tokens lies in the block of the last one."""
    return table[np.arange(len(tokens)), (tokens - 1).clip(min=0) // block_size]
