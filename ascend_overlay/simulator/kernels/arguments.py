"""Checks a kernel's tensor arguments, and returns their values on the host."""

from collections.abc import Sequence

import torch

from ascend_overlay.simulator import formats, memory
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.refusals import Refusal, require

# A dimension is its required size, or a word for one that may have any size.
Shape = Sequence[int | str]


def require_tensor(name: str, tensor: torch.Tensor, dtype: torch.dtype, shape: Shape) -> None:
    """Reject a tensor that has another dtype or shape."""
    if tensor.dtype != dtype:
        raise Refusal(f"`{name}` must be {dtype}, not {tensor.dtype}")
    if tensor.dim() != len(shape) or any(
        isinstance(wanted, int) and wanted != found
        for wanted, found in zip(shape, tensor.shape, strict=True)
    ):
        described = ", ".join(map(str, shape))
        raise Refusal(f"`{name}` must have shape [{described}], not {list(tensor.shape)}")


def require_on_device(name: str, tensor: object) -> None:
    if not (isinstance(tensor, torch.Tensor) and memory.on_device(tensor)):
        raise Refusal(f"`{name}` must be a tensor on the device")


def read(
    name: str, tensor: torch.Tensor, shape: Shape, dtype: torch.dtype = torch.float16
) -> torch.Tensor:
    """Check an input, and return its host alias.

    It may be strided: torch_npu makes inputs contiguous, in a launch of its own.
    """
    require_on_device(name, tensor)
    require_tensor(name, tensor, dtype, shape)
    formats.count_conversion(tensor)
    if not tensor.is_contiguous() and not (tensor.dim() > 1 and tensor.mT.is_contiguous()):
        # The matmuls take a transposed weight without a copy.
        TALLY.launched("aten::copy_", tensor.nbytes)
    return memory.host_alias(tensor)


def read_half(name: str, tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    """Read an input in any 16-bit float type that the chip has."""
    require_on_device(name, tensor)
    is_bfloat16 = tensor.dtype is torch.bfloat16 and CARD.chip.has_bfloat16
    return read(name, tensor, shape, torch.bfloat16 if is_bfloat16 else torch.float16)


def read_nz(name: str, tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    """Check a cache or mask that the kernel reads in place as NZ tiles, and return its alias."""
    require_on_device(name, tensor)
    require_tensor(name, tensor, torch.float16, shape)
    require(tensor.is_contiguous(), f"`{name}` must be contiguous")
    require(formats.keeps_tiles(tensor), f"`{name}` must be in format NZ, cast in this shape")
    return memory.host_alias(tensor)


def output(
    name: str, tensor: torch.Tensor, shape: Shape, dtype: torch.dtype = torch.float16
) -> torch.Tensor:
    """Check a tensor that must be contiguous and ND, such as an output, and return its alias."""
    values = read(name, tensor, shape, dtype)
    require(tensor.is_contiguous(), f"`{name}` must be contiguous")
    require(not memory.allocation_of(tensor).nz, f"`{name}` must be in format ND")
    return values


def host_lengths(name: str, tensor: torch.Tensor, count: int | str) -> list[int]:
    """Return the values of a tensor of lengths, which ATB reads as int32 in host memory."""
    on_host = isinstance(tensor, torch.Tensor) and tensor.is_cpu
    require(on_host, f"`{name}` must be a tensor on the host")
    require_tensor(name, tensor, torch.int32, [count])
    return tensor.tolist()


def query_lengths(seq_len: torch.Tensor, tokens: int) -> list[int]:
    """Check and return each request's query length. `seq_len` is not cumulative."""
    lengths = host_lengths("seq_len", seq_len, "requests")
    require(lengths and min(lengths) > 0, "each `seq_len` must be above 0")
    require(sum(lengths) == tokens, f"`seq_len` sums to {sum(lengths)}, not the {tokens} tokens")
    return lengths
