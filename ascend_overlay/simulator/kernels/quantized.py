"""Implements quantization to int8, and matmuls with int8 or int4 weights."""

from collections.abc import Sequence

import torch

from ascend_overlay.simulator import formats, memory
from ascend_overlay.simulator.arithmetic import round_to
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.kernels.integers import (
    INT4_GROUP_SIZE,
    decode_scale,
    dequantizing_product,
    exact_product,
    int4_product,
    quantize_per_token,
    round_to_int8,
)
from ascend_overlay.simulator.refusals import Refusal, require

_MAX_SIDE = 65535
_MAX_INT4_INPUTS = 29575


@kernel("310p", "a2", misreads="input")
def npu_quantize(
    input: torch.Tensor,
    scales: torch.Tensor,
    zero_points: torch.Tensor,
    dtype: torch.dtype,
    axis: int = 1,
    div_mode: bool = True,
) -> torch.Tensor:
    """Quantize to int8 with one static scale and zero point."""
    is_known = (dtype, axis, div_mode) == (torch.qint8, -1, True)
    require(is_known, "only division into qint8 along the last axis is simulated")
    values = arguments.read("input", input, input.shape, torch.float32)
    divisors = arguments.read("scales", scales, [1], torch.float32)
    zeros = arguments.read("zero_points", zero_points, [1], torch.int32)
    return memory.adopt(round_to_int8(values / divisors + zeros))


@kernel("310p", "a2", misreads="input")
def npu_dynamic_quant(input: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize each row to int8, and return the values and the rows' scales."""
    values = arguments.read_half("input", input, ["rows", "columns"])
    require(CARD.chip.name != "310p" or values.shape[1] % 32 == 0, "32 must divide a row's length")
    rounded, token_scales = quantize_per_token(values)
    return memory.adopt(rounded), memory.adopt(token_scales)


@kernel("310p", "a2", misreads="x1")
def npu_quant_matmul(
    x1: torch.Tensor,
    x2: torch.Tensor,
    scale: torch.Tensor,
    *,
    offset: torch.Tensor | None = None,
    pertoken_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    output_dtype: torch.dtype = torch.int8,
    group_sizes: Sequence[int] = (),
) -> torch.Tensor:
    """Multiply int8 by int8 or by packed int4, add the bias, and scale the result to 16 bits."""
    require(output_dtype in (torch.float16, torch.bfloat16), "only 16-bit results are simulated")
    left = arguments.read("x1", x1, ["m", "k"], torch.int8)
    if x2.dtype is torch.int32:
        require(
            list(group_sizes) == [0, 0, INT4_GROUP_SIZE], "int4 needs `group_sizes` [0, 0, 256]"
        )
        if offset is None or pertoken_scale is None or bias is not None:
            raise Refusal("int4 needs `offset` and `pertoken_scale`, and takes no `bias`")
        out = _int4_matmul(left, x2, scale, offset, pertoken_scale)
        return memory.adopt(round_to(out, output_dtype))
    require(offset is None and not group_sizes, "`offset` and `group_sizes` are for int4 only")
    right = _read_weight("x2", x2, left.shape[1])
    outputs = right.shape[1]
    if scale.dtype is torch.int64:
        is_plain = output_dtype is torch.float16 and pertoken_scale is None
        require(is_plain, "an int64 `scale` goes with float16 and no `pertoken_scale`")
        factors = decode_scale(arguments.read("scale", scale, [outputs], torch.int64))
    else:
        factors = arguments.read("scale", scale, [outputs], torch.float32)
    sums = exact_product(left, right)
    if bias is not None:
        sums += arguments.read("bias", bias, [outputs], torch.int32)
    if pertoken_scale is not None:
        require(CARD.chip.has_per_token_scale, "this chip takes no `pertoken_scale`")
        token_scales = arguments.read("pertoken_scale", pertoken_scale, [len(left)], torch.float32)
        sums *= token_scales[:, None]
    return memory.adopt(round_to(sums * factors, output_dtype))


@kernel("310p", "a2", misreads="x")
def npu_weight_quant_batchmatmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    antiquant_scale: torch.Tensor,
    antiquant_offset: torch.Tensor | None = None,
    *,
    antiquant_group_size: int = 0,
) -> torch.Tensor:
    """Multiply 16-bit activations by int8 or packed int4, dequantized per output or per group."""
    left = arguments.read_half("x", x, ["m", "k"])
    inputs, is_int4 = left.shape[1], weight.dtype is torch.int32
    require(not is_int4 or CARD.chip.name != "310p", "this chip takes no int4")
    require(not is_int4 or weight.is_contiguous(), "a transposed int4 `weight` is not simulated")
    right = arguments.read("weight", weight, [inputs, "n"], torch.int32 if is_int4 else torch.int8)
    shape = [right.shape[1] * (8 if is_int4 else 1)]
    if size := antiquant_group_size:
        fits = size % 32 == 0 and 0 < size < inputs
        require(fits, "`antiquant_group_size` must be a multiple of 32 below k")
        require(inputs % size == 0, "a shorter last group is not simulated")
        shape.insert(0, inputs // size)
    scale = arguments.read("antiquant_scale", antiquant_scale, shape, x.dtype)
    offset = torch.zeros_like(scale)
    if antiquant_offset is not None:
        offset = arguments.read("antiquant_offset", antiquant_offset, shape, x.dtype)
    return memory.adopt(round_to(dequantizing_product(left, right, scale, offset), x.dtype))


@kernel("310p", misreads=None)
def npu_matmul_compress_dequant(
    x1: torch.Tensor,
    x2: torch.Tensor,
    compress_index: torch.Tensor,
    bias: torch.Tensor,
    scale: torch.Tensor,
) -> torch.Tensor:
    """Return zeros on shapes only, and else raise, as only a card can decode a W8A8SC weight."""
    require(not CARD.has_values, "only a card can decode a compressed weight")
    arguments.require_tensor("x1", x1, torch.int8, ["m", "k"])
    arguments.require_tensor("bias", bias, torch.int32, [1, scale.shape[-1]])
    return memory.adopt(torch.zeros(len(x1), scale.shape[-1], dtype=torch.float16))


def _int4_matmul(
    left: torch.Tensor,
    x2: torch.Tensor,
    scale: torch.Tensor,
    offset: torch.Tensor,
    pertoken_scale: torch.Tensor,
) -> torch.Tensor:
    require(CARD.chip.name != "310p", "this chip takes no int4")
    groups, rest = divmod(left.shape[1], INT4_GROUP_SIZE)
    require(not rest, f"{INT4_GROUP_SIZE} must divide the inputs of an int4 weight")
    require(left.shape[1] <= _MAX_INT4_INPUTS, f"int4 takes at most {_MAX_INT4_INPUTS} inputs")
    packed = arguments.read("x2", x2, [left.shape[1], "n / 8"], torch.int32)
    require(packed.is_contiguous(), "an int4 `x2` cannot be transposed")
    outputs = 8 * packed.shape[1]
    scales = arguments.read("scale", scale, [groups, outputs], torch.int64)
    correction = arguments.read("offset", offset, [outputs], torch.float32)
    token_scales = arguments.read("pertoken_scale", pertoken_scale, [len(left), 1], torch.float32)
    return int4_product(left, packed, scales, correction) * token_scales


def _read_weight(name: str, tensor: torch.Tensor, inputs: int) -> torch.Tensor:
    """Check an int8 weight, and return its host alias.

    On the 310P, an NZ weight is cast as [n, k], and passed transposed.
    """
    arguments.require_on_device(name, tensor)
    arguments.require_tensor(name, tensor, torch.int8, [inputs, "n"])
    require(inputs <= _MAX_SIDE, f"the last dimensions must be at most {_MAX_SIDE}")
    if memory.allocation_of(tensor).nz:
        as_it_is = CARD.chip.name == "a2" and formats.keeps_tiles(tensor)
        require(
            as_it_is or formats.keeps_tiles(tensor.T), f"an NZ `{name}` must be a transposed matrix"
        )
        TALLY.nz_matmuls += 1
    elif CARD.chip.internal_format_by_default:
        TALLY.converted(tensor.nbytes)  # the 310P's operator tiles a plain weight
    return memory.host_alias(tensor)
