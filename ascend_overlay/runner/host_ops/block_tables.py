"""Builds the batch's block table and slot mapping from the requests' block tables."""

import numpy as np
import torch

from ascend_overlay.runner.host_ops.ragged import flatten, spans


def gather_block_table_cpu(
    block_table: torch.Tensor,
    output: torch.Tensor,
    idx_mapping: torch.Tensor,
    num_blocks: torch.Tensor,
    num_reqs_padded: int,
) -> None:
    """Copy each request's blocks to its row of `output`, and zero the padding rows."""
    states = idx_mapping.numpy()
    counts = num_blocks.numpy()[states]
    width = counts.max(initial=0)
    gathered = output.numpy()
    # Past its count, a row still holds the blocks of the request that had it before.
    np.copyto(
        gathered[: len(states), :width],
        block_table.numpy()[states, :width],
        where=np.arange(width) < counts[:, None],
    )
    gathered[len(states) : num_reqs_padded] = 0


def compute_slot_mapping_cpu(
    block_table: torch.Tensor,
    slot_mapping: torch.Tensor,
    idx_mapping: torch.Tensor,
    query_start_loc: torch.Tensor,
    positions: torch.Tensor,
    block_size: int,
    mapping_enabled: bool,
    pad_slot_id: int,
) -> None:
    """Write each token's cache slot. Padding and requests mapped below zero get `pad_slot_id`."""
    slots = slot_mapping.numpy()
    slots.fill(pad_slot_id)
    if not mapping_enabled:
        return
    states = idx_mapping.numpy()
    starts, lengths = spans(query_start_loc, len(states))
    requests, offsets = flatten(np.where(states >= 0, lengths, 0))
    tokens = starts[requests] + offsets
    columns, within_block = np.divmod(positions.numpy()[tokens], block_size)
    # Block numbers fit 32 bits; slot numbers need not.
    blocks = block_table.numpy()[states[requests], columns].astype(np.int64)
    slots[tokens] = blocks * block_size + within_block
