"""Implements the 310P's prefill attention without a cache, over sequences packed end to end."""

from collections.abc import Iterator

import torch

from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments, limits, masks
from ascend_overlay.simulator.kernels.attend import attend, attend_masked, mask_source
from ascend_overlay.simulator.refusals import require


class _Sequences:
    """Checks and holds the arguments that the kernels share."""

    def __init__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        seq_len: torch.Tensor,
        heads: int,
        kv_heads: int,
        out: torch.Tensor,
    ) -> None:
        limits.check_heads(heads, kv_heads)
        self.query = arguments.read("query", query, ["tokens", heads, "head size"])
        tokens, _, head_size = query.shape
        limits.check_head_size(head_size)
        self.key = arguments.read("key", key, [tokens, kv_heads, head_size])
        self.value = arguments.read("value", value, key.shape)
        self.out = arguments.output("out", out, query.shape)
        self.lengths = arguments.query_lengths(seq_len, tokens)

    def each(self) -> Iterator[tuple[torch.Tensor, ...]]:
        """Yield each sequence's query, keys, values and output."""
        parts = (t.split(self.lengths) for t in (self.query, self.key, self.value, self.out))
        for query, key, value, out in zip(*parts, strict=True):
            yield query, key.float().transpose(0, 1), value.float().transpose(0, 1), out

    def attend(self, tiles: torch.Tensor | None, scale: float) -> None:
        for query, keys, values, out in self.each():
            mask_rows = mask_source(tiles, 0, len(query), len(query))
            attend_masked(query, keys, values, scale, mask_rows, out)


@kernel("310p", misreads="query")
def _npu_flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    seq_len: torch.Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: torch.Tensor,
) -> None:
    """Attend within each sequence under `mask`, which alone makes it causal."""
    sequences = _Sequences(query, key, value, seq_len, num_heads, num_kv_heads, out)
    sequences.attend(masks.read_square(mask, max(sequences.lengths)), scale_value)


@kernel("310p", misreads="query")
def _npu_flash_attention_v3(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    seq_len: torch.Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    *,
    mask_type: int = 3,
    out: torch.Tensor,
) -> None:
    """Attend causally within each sequence, at any length, with a mask of fixed size."""
    require(mask_type == 3, f"`mask_type` must be 3, not {mask_type}")
    sequences = _Sequences(query, key, value, seq_len, num_heads, num_kv_heads, out)
    masks.check_fixed_tiled(mask)
    sequences.attend(None, scale_value)


@kernel("310p", misreads="query")
def _npu_flash_attention_unpad(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    seq_len: torch.Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: torch.Tensor,
) -> None:
    """Attend without a mask, so that each token sees all of its sequence."""
    sequences = _Sequences(query, key, value, seq_len, num_heads, num_kv_heads, out)
    for queries, keys, values, target in sequences.each():
        target.copy_(attend(queries, keys, values, scale_value))
