"""Calls into ATB, the operator library of the NNAL package, that every chip shares.

Argument order differs between its operators, so all go by keyword.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.kernels import AttentionInputs, Pair


def write_cache(key: Tensor, value: Tensor, cache: Pair, slots: Tensor) -> None:
    torch_npu._npu_reshape_and_cache(
        key=key, value=value, key_cache=cache[0], value_cache=cache[1], slot_indices=slots
    )


def host_lengths(lengths: np.ndarray) -> Tensor:
    """ATB reads these as raw int32."""
    return torch.tensor(lengths, dtype=torch.int32, device="cpu")


def attend_paged(
    operator: Callable[..., None], arguments: dict[str, Tensor], inputs: AttentionInputs
) -> None:
    operator(key_cache=inputs.cache[0], value_cache=inputs.cache[1], **arguments, **_common(inputs))


def attend_fresh(
    operator: Callable[..., None], mask: Tensor, lengths: Tensor, inputs: AttentionInputs
) -> None:
    operator(key=inputs.key, value=inputs.value, mask=mask, seq_len=lengths, **_common(inputs))


def _common(inputs: AttentionInputs) -> dict[str, Any]:
    return {
        "query": inputs.query,
        "num_heads": inputs.query.shape[1],
        "num_kv_heads": inputs.key.shape[1],
        "scale_value": inputs.scale,
        "out": inputs.out,
    }
