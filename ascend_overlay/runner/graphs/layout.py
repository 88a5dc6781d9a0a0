"""Lays a decode step's numbers out as one int32 matrix, with a column for each token.

Its rows are the token's id, whether it is padding, its position, with LoRA its adapter's slot, and
then those of the attention groups. The rows that a step uses come first, so its upload does not
grow with --max-model-len.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from vllm.config import ModelConfig

from ascend_overlay.runner.attention.base import Columns, GraphSupport
from ascend_overlay.runner.graphs.runner import DecodeStep
from ascend_overlay.runner.lora.punica import NO_SLOT

INPUT_ID, IS_PADDING, _POSITION = range(3)


class MatrixLayout:
    """Gives rows of their own to groups that need few at any context, and interleaves the rest."""

    def __init__(
        self, supports: Sequence[GraphSupport], model: ModelConfig, has_lora: bool = False
    ) -> None:
        self._supports = supports
        start = _POSITION + (model.mrope_num_dims if model.uses_mrope else 1)
        self._positions = slice(_POSITION, start) if model.uses_mrope else _POSITION
        self._lora_row = start if has_lora else None
        start += has_lora
        heights = [support.max_rows(model.max_model_len) for support in supports]
        rows: dict[int, slice] = {}  # by group
        for group, (support, height) in enumerate(zip(supports, heights, strict=True)):
            if support.max_rows(2 * model.max_model_len) == height:
                rows[group] = slice(start, start + height, 1)
                start += height
        growing = [group for group in range(len(supports)) if group not in rows]
        for first, group in enumerate(growing, start):
            rows[group] = slice(first, first + heights[group] * len(growing), len(growing))
        self._rows = [rows[group] for group in range(len(supports))]
        self._min_rows = start
        self.max_rows = max(each.stop - each.step + 1 for each in self._rows)

    def pack(self, step: DecodeStep, num_tokens: int) -> np.ndarray:
        """Return the rows that a step uses, padded to `num_tokens` columns."""
        parts = [
            (rows, support.prepare_for_replay(metadata, num_tokens))
            for rows, support, metadata in zip(
                self._rows, self._supports, step.metadata, strict=True
            )
        ]
        ends = [rows.start + rows.step * (len(part) - 1) + 1 for rows, part in parts]
        matrix = np.zeros((max(self._min_rows, *ends), num_tokens), np.int32)
        count = len(step.input_ids)
        matrix[INPUT_ID, :count] = step.input_ids
        matrix[IS_PADDING, count:] = 1
        matrix[self._positions, :count] = step.positions
        if self._lora_row is not None:
            matrix[self._lora_row] = NO_SLOT
            if step.lora_slots is not None:
                matrix[self._lora_row, :count] = step.lora_slots
        for rows, part in parts:
            matrix[rows][: len(part)] = part
        return matrix

    def positions(self, matrix: Tensor) -> Tensor:
        return matrix[self._positions]

    def lora_slots(self, matrix: Tensor) -> Tensor:
        assert self._lora_row is not None
        return matrix[self._lora_row]

    def metadata(self, columns: Columns) -> list[object]:
        """Return what each group's layers get, which reads `columns`."""
        pairs = zip(self._supports, self._rows, strict=True)
        return [support.build_from_columns(columns.rows(rows)) for support, rows in pairs]
