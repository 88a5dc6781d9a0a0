"""Implements the rotary embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_overlay.simulator import memory, traffic
from ascend_overlay.simulator.arithmetic import round_to, saturate
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.kernels.layers import read_floats
from ascend_overlay.simulator.refusals import require

_UNIFIED_BUFFER_BYTES = {"310p": 256 * 1024, "a2": 192 * 1024}
_SECTIONS = ([8, 12, 12], [11, 11, 10], [16, 24, 24], [24, 20, 20], [16, 16, 16, 16])


@kernel("310p", "a2", misreads="sin")
def npu_apply_rotary_pos_emb(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str = "BSND",
    rotary_mode: str = "half",
) -> tuple[Tensor, Tensor]:
    """Rotate `query` and `key` in place."""
    require(layout == "BSND", f"`layout` must be 'BSND', not {layout!r}")
    require(rotary_mode == "half", f"`rotary_mode` must be 'half', not {rotary_mode!r}")
    queries = read_floats("query", query)
    arguments.require_tensor("query", query, query.dtype, [1, "tokens", "heads", "head size"])
    _, tokens, _, size = query.shape
    sizes = CARD.chip.rotary_head_sizes
    require(size in sizes, f"the head size must be one of {sizes}, not {size}")
    keys = arguments.read("key", key, [1, tokens, "heads", size], query.dtype)
    # Huawei's formula, in which bfloat16 is widened to float32.
    is_cast, count = query.dtype == torch.bfloat16, query.shape[2] + key.shape[2]
    cast_size = 4 if is_cast else query.itemsize
    needed = size * (count * cast_size * 5 + query.itemsize * 4 + is_cast * 8)
    room = _UNIFIED_BUFFER_BYTES[CARD.chip.name]
    require(needed <= room, f"{count} heads need {needed} bytes of a unified buffer of {room}")
    cosines = arguments.read("cos", cos, [1, tokens, 1, size], query.dtype).float()
    sines = arguments.read("sin", sin, cos.shape, query.dtype).float()
    for heads in (queries, keys):
        saturate(heads.copy_(_rotate(heads, cosines, sines, by_halves=True)))
    return query, key


@kernel("a2", misreads="r2")
def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    """Return `input` rotated by the cosines `r1` and the sines `r2`, which all heads share."""
    modes = "half", "interleave"
    require(rotary_mode in modes, f"`rotary_mode` must be one of {modes}, not {rotary_mode!r}")
    values = read_floats("input", input)
    require(input.dim() in (3, 4), "`input` must have 3 or 4 dimensions")
    *batch, tokens, heads, size = input.shape
    require(size < 896 and size % 2 == 0, f"the head size must be even and below 896, not {size}")
    requests = batch[0] if batch else 1
    count = max(requests, heads) if rotary_mode == "half" else requests * heads
    require(count < 1000, f"there must be fewer than 1000 requests and heads, not {count}")
    cos = arguments.read("r1", r1, [*[1] * len(batch), tokens, 1, size], input.dtype)
    sin = arguments.read("r2", r2, r1.shape, input.dtype)
    rotated = _rotate(values, cos, sin, by_halves=rotary_mode == "half")
    return memory.adopt(round_to(rotated, input.dtype).contiguous())


@kernel("a2", misreads="query")
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Sequence[int] | None = None,
    rotary_mode: str = "half",
    cache_mode: str = "default",
) -> tuple[Tensor, Tensor]:
    """Return `query` and `key`, with the start of each head rotated by its token's positions."""
    modes = "half", "interleaved"
    require(rotary_mode in modes, f"`rotary_mode` must be one of {modes}, not {rotary_mode!r}")
    queries = read_floats("query", query)
    arguments.require_tensor("query", query, query.dtype, ["tokens", "width"])
    keys = arguments.read("key", key, [len(query), "width"], query.dtype)
    table = arguments.read("cos_sin_cache", cos_sin_cache, ["positions", "size"], query.dtype)
    size, unit = table.shape[1], 64 // query.itemsize
    require(size <= head_size, "the table must be no wider than a head")
    require(size % unit == head_size % unit == 0, f"{unit} must divide the head and rotary sizes")
    require(query.shape[1] % head_size == key.shape[1] % head_size == 0, "rows must be whole heads")
    sections = list(mrope_section) if mrope_section and any(mrope_section) else []
    shape = [len(sections), len(query)] if sections else [len(query)]
    rows = arguments.read("positions", positions, shape, torch.int64)
    require(rows.min() >= 0 and rows.max() < len(table), "a position is outside the table")
    traffic.reads(cos_sin_cache, rows.flatten())
    cos, sin = (_merge_sections(x, sections, cache_mode)[:, None] for x in table[rows].chunk(2, -1))
    by_halves = rotary_mode == "half"
    cos, sin = (x.repeat(1, 1, 2) if by_halves else x.repeat_interleave(2, -1) for x in (cos, sin))

    def rotated(x: Tensor) -> Tensor:
        heads = x.reshape(len(x), -1, head_size)
        turned = round_to(_rotate(heads[..., :size], cos, sin, by_halves), x.dtype)
        return memory.adopt(torch.cat((turned, heads[..., size:]), -1).flatten(1))

    return rotated(queries), rotated(keys)


def _merge_sections(values: Tensor, sections: list[int], cache_mode: str) -> Tensor:
    """Return [tokens, frequencies] from the cosines or sines of each of a token's positions."""
    modes = ("default", "interleave") if len(sections) == 3 else ("default",)
    require(cache_mode in modes, f"`cache_mode` must be one of {modes}, not {cache_mode!r}")
    if not sections:
        return values
    require(sections in _SECTIONS, f"`mrope_section` must be one of {_SECTIONS}")
    require(sum(sections) == values.shape[-1], "`mrope_section` must sum to half the rotary size")
    if cache_mode == "default":
        return torch.cat([part[i] for i, part in enumerate(values.split(sections, -1))], -1)
    merged = values[0].clone()
    for axis in 1, 2:  # Huawei's formula bounds both by the second section
        taken = slice(axis, 3 * sections[1], 3)
        merged[:, taken] = values[axis, :, taken]
    return merged


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, by_halves: bool) -> Tensor:
    """Rotate in float32. Pairs are half a row apart, or else adjacent."""
    x = x.float()
    if by_halves:
        first, second = x.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    else:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * cos + turned * sin
