"""Reads and runs the quantized matrices of one layer's experts."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native.moe import for_each_expert, sort_and_apply
from ascend_overlay.devices.op import Resolver
from ascend_overlay.devices.ops.activation import SWIGLU
from ascend_overlay.devices.ops.quantized import DYNAMIC_EXPERTS
from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.shapes import RowShape, Scheme
from ascend_overlay.weights.description import Description
from ascend_overlay.weights.names import STACKED
from ascend_overlay.weights.quant_weight import PreparedWeight, Shard, Source, read_weight
from ascend_overlay.weights.tensor_files import TensorFiles

# Takes rows that are sorted by expert, and where each expert's rows end.
GroupedMatmul = Callable[[Tensor, Tensor], Tensor]


class ExpertWeights:
    """Holds this worker's `experts`, which are given by their number in the checkpoint."""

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

        self._num_experts = len(experts)
        self._gate_up = [read(expert, "w13_weight", width, hidden) for expert in experts]
        self._down = [read(expert, "w2_weight", hidden, width) for expert in experts]
        self._gate_up_shape = RowShape(torch.get_default_dtype(), 2 * width.size)
        self._hidden_size = hidden_size

    def bind_kernels(self, resolver: Resolver) -> None:
        """Resolve the operators, and lay the matrices out for them."""
        self._swiglu = resolver.resolve(SWIGLU, self._gate_up_shape)
        # Only this scheme has a grouped matmul. The others go expert by expert.
        if all(each.scheme is Scheme.DYNAMIC for each in (*self._gate_up, *self._down)):
            self._matmuls = _grouped(self._gate_up, resolver), _grouped(self._down, resolver)
        else:
            self._matmuls = (
                _expert_by_expert(self._gate_up, resolver, self._gate_up_shape.width),
                _expert_by_expert(self._down, resolver, self._hidden_size),
            )

    def apply(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """Return the weighted sum of each token's experts."""
        gate_up, down = self._matmuls

        def compute(rows: Tensor, ends: Tensor) -> Tensor:
            return down(self._swiglu(gate_up(rows, ends)), ends)

        return sort_and_apply(compute, self._num_experts, x, topk_weights, topk_ids)


def _grouped(matrices: list[PreparedWeight], resolver: Resolver) -> GroupedMatmul:
    kernel = resolver.resolve(DYNAMIC_EXPERTS, matrices[0].input_shape)
    weight = torch.stack([each.matrix.weight for each in matrices])
    scale = torch.stack([each.matrix.scale for each in matrices])
    matrices.clear()  # frees them before the stack is copied again
    return partial(kernel.apply, kernel.prepack(QuantWeight(weight, scale)))


def _expert_by_expert(
    matrices: list[PreparedWeight], resolver: Resolver, num_outputs: int
) -> GroupedMatmul:
    for each in matrices:
        each.bind_kernel(resolver)
    return partial(for_each_expert, lambda expert, rows: matrices[expert](rows), num_outputs)
