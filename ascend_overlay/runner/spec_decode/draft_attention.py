"""Describes a draft model's forward passes to its attention layers."""

from collections.abc import Container, Sequence
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.utils import AttentionGroup

from ascend_overlay.devices.batch import Batch
from ascend_overlay.runner.attention.base import GraphSupport
from ascend_overlay.runner.attention.phases import count_decodes

if TYPE_CHECKING:
    from ascend_overlay.runner.model_runner import OverlayModelRunner


class Blocks(NamedTuple):
    """Holds the blocks of a step's requests, with those that the scheduler added for drafts."""

    tables: list[np.ndarray]  # for each of `DraftAttention.groups`
    capacity: np.ndarray  # how many tokens each request has slots for, in all groups


class DraftAttention:
    """Takes a draft's layers out of the runner's attention groups, and builds their metadata.

    The target's steps and graphs then name none of them. The KV cache groups stay as they are, so
    the draft's caches are allocated, copied and zeroed with the target's.
    """

    def __init__(self, runner: "OverlayModelRunner", layer_names: Container[str]) -> None:
        self._runner = runner
        self.groups: list[AttentionGroup] = []
        for groups in runner.attn_groups:
            for group in groups:
                if ours := [name for name in group.layer_names if name in layer_names]:
                    # The builder holds this list too.
                    group.layer_names[:] = [x for x in group.layer_names if x not in layer_names]
                    builder = copy(group.get_metadata_builder(0))
                    builder.layer_names, builder.decode_query_len = ours, 1
                    self.groups += [replace(group, layer_names=ours, metadata_builders=[builder])]
            groups[:] = [group for group in groups if group.layer_names]
        self.layer_names = [name for group in self.groups for name in group.layer_names]

    def blocks(self, slots: np.ndarray) -> Blocks:
        """Return the blocks of the requests in these slots of the runner's state."""
        held = self._runner.block_tables
        tables, capacity = [], np.full(len(slots), self._runner.max_model_len)
        for group in self.groups:
            counts = held.num_blocks_np[group.kv_cache_group_id, slots]
            table = held.block_tables_np[group.kv_cache_group_id][slots, : counts.max()]
            table[np.arange(table.shape[1]) >= counts[:, None]] = 0  # an earlier request's
            tables.append(table)
            capacity = np.minimum(capacity, counts * group.kv_cache_spec.block_size)
        return Blocks(tables, capacity)

    def build(
        self, blocks: Blocks, query_lens: np.ndarray, context_lens: np.ndarray, max_decode_len: int
    ) -> list[object]:
        """Return each group's metadata for one causal forward pass.

        The leading requests with at most `max_decode_len` tokens become a decode for each token.
        A request that would pass its capacity runs in block 0, and gets a draft of no worth.
        """
        fits = context_lens <= blocks.capacity
        context_lens = np.where(fits, context_lens, query_lens).astype(np.int32)
        piece_lens = query_lens.copy()
        piece_lens[: count_decodes(query_lens, max_decode_len)] = 1
        metadata = []
        for group, table in zip(self.groups, blocks.tables, strict=True):
            size = group.kv_cache_spec.block_size
            batch = Batch(query_lens, context_lens, table * fits[:, None], size)
            if (piece_lens != query_lens).any():
                batch = batch.split_queries(piece_lens)
            metadata.append(build_metadata(group, batch))
        return metadata

    def by_layer(self, metadata: Sequence[object]) -> dict[str, object]:
        """Return the metadata as vLLM's forward context holds it."""
        pairs = zip(self.groups, metadata, strict=True)
        return {name: each for group, each in pairs for name in group.layer_names}

    def graph_supports(self) -> list[GraphSupport | str]:
        """Return, for each group, the means to replay it with one token a row."""
        return [group.get_metadata_builder(0).graph_support() for group in self.groups]


def build_metadata(group: AttentionGroup, batch: Batch, slots: np.ndarray | None = None) -> object:
    """Let a group's builder describe a batch, as it does one of vLLM's steps.

    Without `slots`, a request's tokens are written at the end of its context.
    """
    starts = torch.from_numpy(np.append(0, batch.query_lens.cumsum()).astype(np.int32))
    if slots is None:
        rows = np.arange(len(batch)).repeat(batch.query_lens)
        columns, offsets = np.divmod(batch.positions(), batch.block_size)
        slots = batch.block_table[rows, columns].astype(np.int64) * batch.block_size + offsets
    common = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=torch.from_numpy(batch.context_lens.astype(np.int32)),
        num_reqs=len(batch),
        num_actual_tokens=batch.num_tokens,
        max_query_len=int(batch.query_lens.max()),
        max_seq_len=int(batch.context_lens.max()),
        block_table_tensor=torch.from_numpy(batch.block_table),
        slot_mapping=torch.from_numpy(slots),
    )
    return group.get_metadata_builder(0).build(0, common)
