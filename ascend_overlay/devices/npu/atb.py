"""Calls the operators of ATB, the library of the NNAL package, that every chip shares.

Argument order differs between its operators, so all go by keyword.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.kernels import AttentionInputs


def write_cache(key: Tensor, value: Tensor, cache: Sequence[Tensor], slots: Tensor) -> None:
    torch_npu._npu_reshape_and_cache(
        key=key, value=value, key_cache=cache[0], value_cache=cache[1], slot_indices=slots
    )


def host_lengths(lengths: np.ndarray) -> Tensor:
    """Return lengths as int32 on the host, as ATB reads them raw."""
    return torch.tensor(lengths, dtype=torch.int32, device="cpu")


def attend_paged(
    operator: Callable[..., None], arguments: dict[str, Tensor], inputs: AttentionInputs
) -> None:
    operator(key_cache=inputs.cache[0], value_cache=inputs.cache[1], **arguments, **_common(inputs))


def attend_fresh(
    operator: Callable[..., None], mask: Tensor, lengths: Tensor, inputs: AttentionInputs
) -> None:
    operator(key=inputs.key, value=inputs.value, mask=mask, seq_len=lengths, **_common(inputs))


def attend_unmasked(width: int, lengths: Tensor, inputs: AttentionInputs) -> None:
    """Attend both ways, with heads padded with zeros to `width`, which changes no score."""
    size = inputs.query.shape[2]
    query, key, value = (
        functional.pad(x, (0, width - size)) if width > size else x for x in inputs.qkv
    )
    out = inputs.out if width == size else torch.empty_like(query)
    wide = inputs._replace(query=query, key=key, value=value, out=out)
    torch_npu._npu_flash_attention_unpad(key=key, value=value, seq_len=lengths, **_common(wide))
    if width > size:
        inputs.out.copy_(out[..., :size])


def _common(inputs: AttentionInputs) -> dict[str, object]:
    return {
        "query": inputs.query,
        "num_heads": inputs.query.shape[1],
        "num_kv_heads": inputs.key.shape[1],
        "scale_value": inputs.scale,
        "out": inputs.out,
    }
