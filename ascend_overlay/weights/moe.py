"""Reads and runs the quantized matrices of one layer's experts."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from ascend_overlay.devices.native.moe import Groups
from ascend_overlay.devices.native.quantized import Rows, in_floats
from ascend_overlay.devices.op import Op, Resolver
from ascend_overlay.devices.ops.activation import resolve_activation
from ascend_overlay.devices.ops.moe import PERMUTE
from ascend_overlay.devices.ops.quantized_experts import (
    DYNAMIC_EXPERTS,
    DYNAMIC_EXPERTS_SWIGLU,
    EXPERT_LOOP,
    GROUPED_OPS,
    INT4_EXPERTS,
    GroupedQuantKernel,
    GroupedShape,
    stack,
)
from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.shapes import SILU, MoEShape
from ascend_overlay.weights.description import Description
from ascend_overlay.weights.names import STACKED
from ascend_overlay.weights.quant_weight import PreparedWeight, Shard, Source, read_weight
from ascend_overlay.weights.tensor_files import TensorFiles

GroupedOp = Op[GroupedShape, GroupedQuantKernel]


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
            form = description.format_of(description.shared_label(names))
            found = read_weight(files, form, sources, columns)
            return PreparedWeight(*found, current_device().torch_device)

        self.gate_up = [read(expert, "w13_weight", width, hidden) for expert in experts]
        self.down = [read(expert, "w2_weight", hidden, width) for expert in experts]

    def bind_kernels(self, shape: MoEShape, resolver: Resolver) -> None:
        """Resolve the operators, and lay the matrices out for them."""
        hidden, width = shape.hidden_size, shape.intermediate_size
        gate_up_shape = GroupedShape(shape.dtype, shape.num_experts, hidden, 2 * width)
        down_shape = GroupedShape(shape.dtype, shape.num_experts, width, hidden)
        gate_up_shape = gate_up_shape._replace(group_size=self.gate_up[0].group_size)
        down_shape = down_shape._replace(group_size=self.down[0].group_size)
        gate_up_op = _grouped_op(self.gate_up, gate_up_shape, resolver)
        down_op = _grouped_op(self.down, down_shape, resolver)
        fuses_swiglu = (
            shape.activation == SILU
            and gate_up_op is DYNAMIC_EXPERTS
            and down_op in (DYNAMIC_EXPERTS, INT4_EXPERTS)  # which round each token's inputs too
            and resolver.device.uses(DYNAMIC_EXPERTS_SWIGLU, gate_up_shape)
        )
        if fuses_swiglu:
            gate_up_op, swiglu = DYNAMIC_EXPERTS_SWIGLU, None
        else:
            swiglu = resolve_activation(resolver, shape)
        gate_up = _bind(gate_up_op, self.gate_up, gate_up_shape, resolver)
        down = _bind(down_op, self.down, down_shape, resolver)

        def run(rows: Tensor, groups: Groups) -> Tensor:
            product = gate_up(rows, groups)
            return in_floats(down(swiglu(in_floats(product)) if swiglu else product, groups))

        self.run = run
        # (x, topk_weights, topk_ids) -> the weighted sum of each token's experts
        self.apply = partial(resolver.resolve(PERMUTE, shape), run, shape.num_experts)


def _grouped_op(
    matrices: list[PreparedWeight], shape: GroupedShape, resolver: Resolver
) -> GroupedOp | None:
    """Return the operator that multiplies by all the matrices at once, if the device has one."""
    (scheme, _), *others = {(each.scheme, each.group_size) for each in matrices}
    if others or any(each.matrix.input_order is not None for each in matrices):
        return None
    return next((op for op in GROUPED_OPS.get(scheme, ()) if resolver.device.uses(op, shape)), None)


def _bind(
    op: GroupedOp | None, matrices: list[PreparedWeight], shape: GroupedShape, resolver: Resolver
) -> Callable[[Rows, Groups], Rows]:
    """Return the product of rows, sorted by expert, with the matrices."""
    if op:
        kernel = resolver.resolve(op, shape)
        stacked = stack([each.matrix for each in matrices])
        matrices.clear()  # frees them before the stack is copied again
        return partial(kernel.apply, kernel.prepack(stacked))
    for each in matrices:
        each.bind_kernel(resolver)
    loop = resolver.resolve(EXPERT_LOOP, shape)
    return lambda x, groups: loop(
        lambda expert, rows: matrices[expert].apply(rows), shape.num_outputs, in_floats(x), groups
    )
