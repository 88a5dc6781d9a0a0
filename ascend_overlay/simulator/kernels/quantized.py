"""Implements quantization to int8, and matmuls with int8 weights. Sums of integers are exact."""

from typing import NoReturn

import torch

from ascend_overlay.simulator import formats, memory
from ascend_overlay.simulator.arithmetic import round_to
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.refusals import Refusal, require

_MAX_SIDE = 65535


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
    return memory.adopt(_round_to_int8(values / divisors + zeros))


@kernel("a2", misreads="input")
def npu_dynamic_quant(input: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize each row to int8, and return the values and the rows' scales."""
    rounded, token_scales = _quantize_per_token(
        arguments.read_half("input", input, ["rows", "columns"])
    )
    return memory.adopt(rounded), memory.adopt(token_scales)


@kernel("310p", "a2", misreads="x1")
def npu_quant_matmul(
    x1: torch.Tensor,
    x2: torch.Tensor,
    scale: torch.Tensor,
    *,
    pertoken_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    output_dtype: torch.dtype = torch.int8,
) -> torch.Tensor:
    """Multiply two int8 matrices, add the bias, and scale the result to 16-bit floats."""
    require(output_dtype in (torch.float16, torch.bfloat16), "only 16-bit results are simulated")
    left = arguments.read("x1", x1, ["m", "k"], torch.int8)
    right = _read_weight("x2", x2, left.shape[1])
    outputs = right.shape[1]
    if scale.dtype is torch.int64:
        is_plain = output_dtype is torch.float16 and pertoken_scale is None
        require(is_plain, "an int64 `scale` goes with float16 and no `pertoken_scale`")
        factors = arguments.read("scale", scale, [outputs], torch.int64).int().view(torch.float32)
    else:
        factors = arguments.read("scale", scale, [outputs], torch.float32)
    sums = left.double() @ right.double()
    if bias is not None:
        sums += arguments.read("bias", bias, [outputs], torch.int32)
    if pertoken_scale is not None:
        require(CARD.chip.has_per_token_scale, "this chip takes no `pertoken_scale`")
        token_scales = arguments.read("pertoken_scale", pertoken_scale, [len(left)], torch.float32)
        sums *= token_scales[:, None]
    return memory.adopt(round_to(sums * factors, output_dtype))


@kernel("310p", "a2", misreads="x")
def npu_weight_quant_batchmatmul(
    x: torch.Tensor, weight: torch.Tensor, antiquant_scale: torch.Tensor
) -> torch.Tensor:
    """Multiply 16-bit activations by an int8 weight, dequantized per output channel."""
    left = arguments.read_half("x", x, ["m", "k"])
    right = arguments.read("weight", weight, [left.shape[1], "n"], torch.int8)
    scale = arguments.read("antiquant_scale", antiquant_scale, [right.shape[1]], x.dtype)
    return memory.adopt(round_to(left.float() @ (right * scale).float(), x.dtype))


@kernel("310p", misreads="x")
def npu_quant_grouped_matmul_dequant(
    x: torch.Tensor,
    quantized_weight: torch.Tensor,
    weight_scale: torch.Tensor,
    group_list: torch.Tensor,
    *,
    quant_mode: str = "pertoken",
) -> torch.Tensor:
    """Quantize each row, multiply it by its expert's int8 weight, and return float16."""
    require(quant_mode == "pertoken", "only `quant_mode` 'pertoken' is simulated")
    rounded, token_scales = _quantize_per_token(arguments.read("x", x, ["rows", "k"]))
    arguments.require_on_device("quantized_weight", quantized_weight)
    arguments.require_tensor(
        "quantized_weight", quantized_weight, torch.int8, ["e", "n", x.shape[1]]
    )
    require(formats.keeps_tiles(quantized_weight), "`quantized_weight` must be in format NZ")
    weights = memory.host_alias(quantized_weight)
    scales = arguments.read("weight_scale", weight_scale, weights.shape[:2], torch.float32)
    ends = arguments.read("group_list", group_list, [len(weights)], torch.int64).tolist()
    require(ends == sorted(ends) and ends[-1] == len(x), "`group_list` must add up to every row")
    groups = zip(rounded.tensor_split(ends[:-1]), weights, scales, strict=True)
    sums = torch.cat([rows.double() @ weight.double().T * scale for rows, weight, scale in groups])
    return memory.adopt(round_to(sums * token_scales[:, None], torch.float16))


@kernel("310p", misreads=None)
def npu_matmul_compress_dequant(*args: torch.Tensor) -> NoReturn:
    """Raise an error, as only a card can decode a W8A8SC weight."""
    raise Refusal("only a card can decode a compressed weight")


def _quantize_per_token(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    token_scales = values.float().abs().amax(1) / 127
    return _round_to_int8(values.float() / token_scales[:, None]), token_scales


def _round_to_int8(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0).round().clamp(-128, 127).to(torch.int8).contiguous()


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
        TALLY.format_conversions += 1  # on the 310P the operator tiles a plain weight itself
    return memory.host_alias(tensor)
