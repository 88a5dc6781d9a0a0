"""Implements the grouped matmuls, which multiply each group of rows by its expert's weight.

Rows beyond the last group are left unwritten, and an expert with no rows is not read.
"""

from collections.abc import Callable, Sequence

import torch

from ascend_overlay.simulator import formats, memory, traffic
from ascend_overlay.simulator.arithmetic import round_to
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.kernels.integers import (
    INT4_GROUP_SIZE,
    dequantizing_product,
    exact_product,
    int4_product,
    quantize_per_token,
    round_to_int8,
)
from ascend_overlay.simulator.refusals import require
from ascend_overlay.simulator.shapes_only import turns

Tensors = Sequence[torch.Tensor]

_CUMULATIVE, _COUNTS = 0, 1
_MAX_GROUPS = 1024
_MAX_SIDE = 65535
_MAX_INT4_INPUTS = 18432
_MAX_SWIGLU_OUTPUTS = 10240


@kernel("310p", "a2", misreads="x")
def npu_grouped_matmul(
    x: Tensors,
    weight: Tensors,
    *,
    group_list: torch.Tensor,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = _CUMULATIVE,
    bias: Tensors = (),
    scale: Tensors = (),
    antiquant_scale: Tensors = (),
    antiquant_offset: Tensors = (),
    per_token_scale: Tensors = (),
    output_dtype: torch.dtype | None = None,
) -> list[torch.Tensor]:
    """Multiply 16-bit rows by 16-bit weights, or 16-bit or int8 rows by int8 or int4 weights."""
    is_single = len(x) == len(weight) == 1 and split_item in (2, 3) and group_type == 0
    require(is_single, "only one tensor, split by rows, is simulated")
    is_int4 = weight[0].dtype is torch.int32 and bool(scale or antiquant_scale)
    if scale:
        require(output_dtype in (torch.float16, torch.bfloat16), "int8 needs a 16-bit result")
        rows = arguments.read("x", x[0], ["rows", "inputs"], torch.int8)
    else:
        require(not per_token_scale, "`per_token_scale` needs `scale`")
        rows = arguments.read_half("x", x[0], ["rows", "inputs"])
    stored = torch.int32 if is_int4 else torch.int8 if antiquant_scale else rows.dtype
    weights = _read_weights("weight", weight[0], stored, ["experts", rows.shape[1], "outputs"])
    require(len(weights) <= _MAX_GROUPS, f"it takes at most {_MAX_GROUPS} groups")
    # With int4 weights the operator reads counts, whatever it is told.
    sizes = _read_sizes(group_list, weights, rows, group_list_type == _CUMULATIVE and not is_int4)
    if CARD.chip.limited_experts:
        require(weights.dtype is torch.float16, "it takes float16 only")
        require(formats.keeps_tiles(weight[0]), "`weight` must be in format NZ, cast in this shape")
        require(weights.shape[2] % 16 == 0, "16 must divide the outputs")
        require(sizes.sum() == len(rows), "the groups must cover every row")

    dtype = output_dtype or rows.dtype
    if is_int4 and scale:
        require(bias and per_token_scale, "int4 needs `bias` and `per_token_scale`")
        out = _by_int4(rows, sizes, weights, scale[0], bias[0])
    elif scale:
        out = _by_int8(rows, sizes, weights, scale[0], bias[0] if bias else None, dtype)
    elif antiquant_scale:
        require(antiquant_offset, "`antiquant_scale` needs `antiquant_offset`")
        experts, inputs, outputs = weights.shape
        shape: arguments.Shape = [experts, "groups", 8 * outputs] if is_int4 else [experts, outputs]
        steps = arguments.read("antiquant_scale", antiquant_scale[0], shape, dtype)
        require(not is_int4 or inputs % steps.shape[1] == 0, "the groups must divide the inputs")
        zeros = arguments.read("antiquant_offset", antiquant_offset[0], steps.shape, dtype)
        out = _by_group(dequantizing_product, rows, sizes, steps.shape[-1], weights, steps, zeros)
    else:
        out = _by_group(_float_product, rows, sizes, weights.shape[2], weights)
    if bias and not scale:
        bias_dtype = torch.float32 if rows.dtype is torch.bfloat16 else rows.dtype
        biases = arguments.read("bias", bias[0], [len(weights), out.shape[1]], bias_dtype)
        out[: int(sizes.sum())] += biases.repeat_interleave(sizes, dim=0)
    if per_token_scale:
        out *= _read_token_scales("per_token_scale", per_token_scale[0], rows)
    return [memory.adopt(round_to(out, dtype))]


@kernel("a2", misreads="x")
def npu_grouped_matmul_swiglu_quant(
    x: torch.Tensor,
    weight: torch.Tensor,
    group_list: torch.Tensor,
    weight_scale: torch.Tensor,
    x_scale: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """Return SwiGLU of the int8 products in int8, each row's scale, and an unused tensor."""
    rows = arguments.read("x", x, ["rows", "inputs"], torch.int8)
    weights = _read_weights("weight", weight, torch.int8, ["experts", rows.shape[1], "outputs"])
    # A card does not check this. It reads any weight as tiles.
    require(formats.keeps_tiles(weight), "`weight` must be in format NZ, cast in this shape")
    _, inputs, outputs = weights.shape
    require(inputs % 16 == outputs % 32 == 0, "`weight` must fill its tiles of 16 by 32")
    require(outputs <= _MAX_SWIGLU_OUTPUTS, f"it takes at most {_MAX_SWIGLU_OUTPUTS} outputs")
    sizes = _read_sizes(group_list, weights, rows, cumulative=True)
    products = _by_int8(rows, sizes, weights, weight_scale, None, torch.float16)
    gate, up = (products * _read_token_scales("x_scale", x_scale, rows)).chunk(2, 1)
    rounded, token_scales = quantize_per_token(torch.nn.functional.silu(gate) * up)
    unused = memory.poison(torch.empty((), dtype=torch.float32))
    return tuple(map(memory.adopt, (rounded, token_scales, unused)))


@kernel("310p", misreads="x")
def npu_quant_grouped_matmul_dequant(
    x: torch.Tensor,
    quantized_weight: torch.Tensor,
    weight_scale: torch.Tensor,
    group_list: torch.Tensor,
    *,
    x_scale: torch.Tensor | None = None,
    quant_mode: str = "pertoken",
) -> torch.Tensor:
    """Round each row to int8, by `x_scale` or its own range, and return its product in float16."""
    require(quant_mode == "pertoken", "only `quant_mode` 'pertoken' is simulated")
    values = arguments.read("x", x, ["rows", "k"])
    weights = _read_weights(
        "quantized_weight", quantized_weight, torch.int8, ["e", "n", x.shape[1]]
    )
    require(formats.keeps_tiles(quantized_weight), "`quantized_weight` must be in format NZ")
    require(weights.shape[1] % 16 == weights.shape[2] % 16 == 0, "16 must divide n and k")
    sizes = _read_sizes(group_list, weights, values, cumulative=True)
    require(sizes.sum() == len(x), "`group_list` must add up to every row")
    if x_scale is None:
        rounded, token_scales = quantize_per_token(values)
        token_scales = token_scales[:, None]
    else:
        token_scales = _read_token_scales("x_scale", x_scale, values)
        rounded = round_to_int8(values / token_scales)
    out = _by_int8(rounded, sizes, weights.mT, weight_scale, None, torch.float16)
    return memory.adopt(round_to(out * token_scales, torch.float16))


def _read_weights(
    name: str, tensor: torch.Tensor, dtype: torch.dtype, shape: arguments.Shape
) -> torch.Tensor:
    arguments.require_on_device(name, tensor)
    arguments.require_tensor(name, tensor, dtype, shape)
    require(max(tensor.shape[1:]) <= _MAX_SIDE, f"a matrix's sides must be at most {_MAX_SIDE}")
    return memory.host_alias(tensor)


def _read_sizes(
    group_list: torch.Tensor, weights: torch.Tensor, rows: torch.Tensor, cumulative: bool
) -> torch.Tensor:
    sizes = arguments.read("group_list", group_list, [len(weights)], torch.int64)
    if cumulative:
        sizes = sizes.diff(prepend=sizes.new_zeros(1))
    require(sizes.min() >= 0 and sizes.sum() <= len(rows), "`group_list` does not fit the rows")
    return sizes


def _read_token_scales(name: str, tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return arguments.read(name, tensor, [len(rows)], torch.float32)[:, None]


def _by_group(
    product: Callable[..., torch.Tensor],
    rows: torch.Tensor,
    sizes: torch.Tensor,
    num_outputs: int,
    *stacked: torch.Tensor,
) -> torch.Tensor:
    """Call `product` on each group's rows, and its expert's part of each of `stacked`."""
    out = memory.poison(torch.empty(len(rows), num_outputs, dtype=torch.float32))
    in_use, ends = sizes.nonzero().flatten(), sizes.cumsum(0)
    for tensor in stacked:
        traffic.reads(tensor, in_use)
    for expert in turns(in_use.tolist()):
        group = slice(ends[expert] - sizes[expert], ends[expert])
        out[group] = product(rows[group], *(tensor[expert] for tensor in stacked))
    return out


def _float_product(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    traffic.computes(2 * len(rows) * matrix.numel())
    return rows.float() @ matrix.float()


def _by_int8(
    rows: torch.Tensor,
    sizes: torch.Tensor,
    weights: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    result_dtype: torch.dtype,
) -> torch.Tensor:
    def product(
        some: torch.Tensor, matrix: torch.Tensor, steps: torch.Tensor, added: torch.Tensor | int = 0
    ) -> torch.Tensor:
        return (exact_product(some, matrix) + added) * steps

    needs_bfloat16 = bias is not None and result_dtype is torch.bfloat16
    scale_dtype = torch.bfloat16 if needs_bfloat16 else torch.float32
    stacked = [weights, arguments.read("scale", scale, weights.shape[::2], scale_dtype)]
    if bias is not None:
        stacked.append(arguments.read("bias", bias, weights.shape[::2], torch.int32))
    return _by_group(product, rows, sizes, weights.shape[2], *stacked)


def _by_int4(
    rows: torch.Tensor,
    sizes: torch.Tensor,
    weights: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor,
) -> torch.Tensor:
    experts, inputs, outputs = len(weights), rows.shape[1], 8 * weights.shape[2]
    require(weights.is_contiguous(), "an int4 `weight` cannot be transposed")
    require(inputs <= _MAX_INT4_INPUTS, f"int4 takes at most {_MAX_INT4_INPUTS} inputs")
    steps = arguments.read("scale", scale, [experts, "groups", outputs], torch.int64)
    fits = steps.shape[1] == 1 or steps.shape[1] * INT4_GROUP_SIZE == inputs
    require(fits, f"`scale` must have one group, or one for every {INT4_GROUP_SIZE} inputs")
    corrections = arguments.read("bias", bias, [experts, outputs], torch.float32)
    return _by_group(int4_product, rows, sizes, outputs, weights, steps, corrections)
