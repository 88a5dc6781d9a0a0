"""The quantized matrices of one layer's experts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import Kernels, QuantWeight
from ascend_overlay.devices.native.moe import for_each_expert, sort_and_apply
from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.shapes import Scheme
from ascend_overlay.weights.description import Description
from ascend_overlay.weights.names import STACKED
from ascend_overlay.weights.quant_weight import PreparedWeight, Shard, Source, read_weight
from ascend_overlay.weights.tensor_files import TensorFiles


class ExpertWeights:
    """`experts` are this worker's, by their number in the checkpoint."""

    def __init__(
        self,
        files: TensorFiles,
        description: Description,
        layer: str,
        experts: Sequence[int],
        hidden_size: int,
        width: Shard,
    ) -> None:
        hidden = Shard(hidden_size, 0, hidden_size)

        def read(expert: int, stacked: str, rows: Shard, columns: Shard) -> PreparedWeight:
            names = [f"{layer}.{expert}.{part}" for part in STACKED[stacked]]
            sources = [Source(name, [rows]) for name in names]
            found = read_weight(files, description.shared_label(names), sources, columns)
            return PreparedWeight(*found, current_device().torch_device)

        self._steps = [
            [read(expert, "w13_weight", width, hidden) for expert in experts],
            [read(expert, "w2_weight", hidden, width) for expert in experts],
        ]
        self._widths = 2 * width.size, hidden_size
        schemes = {held.scheme for step in self._steps for held in step}
        # Only this scheme has a grouped matmul. The others go expert by expert.
        self._is_grouped = schemes == {Scheme.DYNAMIC}
        self.schemes = frozenset([Scheme.DYNAMIC_EXPERTS] if self._is_grouped else schemes)

    def prepack(self, kernels: Kernels) -> None:
        self._swiglu, self._matmuls = kernels.swiglu, []
        for width in self._widths:
            step = self._steps.pop(0)  # so that it is freed once stacked
            self._matmuls.append(
                _grouped(step, kernels) if self._is_grouped else _each(step, kernels, width)
            )

    def apply(self, count: int, x: Tensor, topk_weights: Tensor, experts: Tensor) -> Tensor:
        gate_up, down = self._matmuls

        def compute(rows: Tensor, ends: Tensor) -> Tensor:
            return down(self._swiglu(gate_up(rows, ends)), ends)

        return sort_and_apply(compute, count, x, topk_weights, experts)


def _grouped(step: list[PreparedWeight], kernels: Kernels) -> Any:
    weight = torch.stack([held.matrix.weight for held in step])
    scale = torch.stack([held.matrix.scale for held in step])
    step.clear()
    kernel = kernels.dynamic_experts
    return partial(kernel.apply, kernel.prepare(QuantWeight(weight, scale)))


def _each(step: list[PreparedWeight], kernels: Kernels, width: int) -> Any:
    for held in step:
        held.prepack(kernels)
    return partial(for_each_expert, lambda expert, rows: step[expert](rows), width)
