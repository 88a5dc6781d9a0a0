"""Packs the slots, lengths and block tables of a decode step into the columns that a graph reads.

Each token is a row of the decode kernel's batch, so a request may have several.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from ascend_overlay.devices.batch import Batch, UploadedBatch
from ascend_overlay.devices.kernels import MAX_REQUESTS
from ascend_overlay.math_utils import cdiv
from ascend_overlay.runner.attention.base import Columns

_CONTEXT_LEN, _FIRST_BLOCK = range(2)


def count_as_decodes(batch: Batch, decode_query_len: int) -> int | None:
    """Return how many full decodes hold a step's rows, or None if a request has more than one's.

    With three drafts, requests of 4, 1 and 2 tokens fit in the 8 rows of two decodes.
    """
    if batch.query_lens.max() > decode_query_len or batch.num_tokens > MAX_REQUESTS:
        return None
    return cdiv(batch.num_tokens, decode_query_len)


class DecodeRows:
    """Lays out a row of slots and then, for each window, the lengths and blocks within it.

    The windows' rows alternate, so that a row's place does not depend on the contexts.
    """

    def __init__(self, block_size: int, windows: Sequence[int | None] = (None,)) -> None:
        self._block_size = block_size
        self._windows = windows

    def max_rows(self, max_model_len: int) -> int:
        widest = max(self._max_blocks(window, max_model_len) for window in self._windows)
        return 1 + len(self._windows) * (_FIRST_BLOCK + widest)

    def pack(self, batch: Batch, slots: np.ndarray, num_tokens: int) -> np.ndarray:
        """Pad with contexts of one token in block 0, which vLLM gives to no request."""
        batch = batch.one_token_a_row()
        seen = [replace(batch, window=x).within_window() if x else batch for x in self._windows]
        widths = [cdiv(int(each.context_lens.max()), self._block_size) for each in seen]
        matrix = np.zeros((1 + len(seen) * (_FIRST_BLOCK + max(widths)), num_tokens), np.int32)
        matrix[0, : len(slots)] = slots
        for place, (each, width) in enumerate(zip(seen, widths, strict=True)):
            rows = matrix[self._rows_of(place)]
            rows[_CONTEXT_LEN] = 1
            rows[_CONTEXT_LEN, : len(each)] = each.context_lens
            rows[_FIRST_BLOCK : _FIRST_BLOCK + width, : len(each)] = each.block_table[:, :width].T
        return matrix

    def unpack(self, columns: Columns) -> tuple[Tensor, list[UploadedBatch]]:
        """Return the slots, and a batch for each window. Its host arrays are views of `columns`."""
        batches = [
            self._batch(columns.rows(self._rows_of(place)), window)
            for place, window in enumerate(self._windows)
        ]
        return columns.device[0].clone(), batches

    def _rows_of(self, place: int) -> slice:
        return slice(1 + place, None, len(self._windows))

    def _batch(self, columns: Columns, window: int | None) -> UploadedBatch:
        blocks = columns.rows(slice(_FIRST_BLOCK, None))
        if window:
            blocks = blocks.rows(slice(self._max_blocks(window, sys.maxsize)))
        # Each in an allocation of its own, as the kernels had them when they were confirmed.
        table = blocks.device.new_empty(blocks.host.T.shape).copy_(blocks.device.T)
        return UploadedBatch(
            query_lens=np.ones(len(table), np.int32),
            context_lens=columns.host[_CONTEXT_LEN],
            block_table=blocks.host.T,
            block_size=self._block_size,
            window=window,
            device_context_lens=columns.device[_CONTEXT_LEN].clone(),
            device_block_table=table,
        )

    def _max_blocks(self, window: int | None, max_model_len: int) -> int:
        """Return how many blocks a token may see. A window may start at the end of one."""
        longest = min(window + self._block_size - 1, max_model_len) if window else max_model_len
        return cdiv(longest, self._block_size)
