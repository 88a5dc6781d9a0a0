"""Attention on the A2 and A3. Unlike the 310P's, these operators take all lengths on the host."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Attend, AttentionInputs, Candidate
from ascend_overlay.devices.npu import atb
from ascend_overlay.devices.shapes import ModelShape

_FUSED = "npu_fused_infer_attention_score"
_FUSED_HEAD_SIZES = (128, 192)  # documented for packed tokens; others are tried all the same
_MASK_SIDE = 2048  # the one size that serves any context
_NO_MASK, _CAUSAL_FROM_THE_END, _BAND = 0, 3, 4  # values of sparse_mode


def attention_candidates(device: Device, shape: ModelShape) -> dict[str, list[Candidate]]:
    fused = _FusedAttention(device)
    documented = shape.head_size in _FUSED_HEAD_SIZES
    paged = Candidate(_FUSED, fused.paged, documented)
    prefill = _fresh_candidates(fused, shape.head_size)
    return {
        "write_cache": [
            Candidate("_npu_reshape_and_cache", atb.write_cache),
            Candidate("npu_scatter_pa_kv_cache", _scatter),
        ],
        "decode": [Candidate("_npu_paged_attention", partial(_decode, device)), paged],
        "prefill": prefill,
        "chunked_prefill": [paged],
        "windowed": [paged],
        "bidirectional": _fresh_candidates(fused, shape.encoder.head_size) if shape.encoder else [],
        "expanded_prefill": prefill,
    }


def _fresh_candidates(fused: "_FusedAttention", head_size: int) -> list[Candidate]:
    documented = head_size in _FUSED_HEAD_SIZES
    found = [Candidate(_FUSED, partial(fused.fresh, head_size), documented)]
    if not documented and (wider := [size for size in _FUSED_HEAD_SIZES if size > head_size]):
        found.append(Candidate(f"{_FUSED} (padded)", partial(fused.fresh, wider[0])))
    return found


def _scatter(key: Tensor, value: Tensor, cache: Sequence[Tensor], slots: Tensor) -> None:
    # The default mode is for an NZ cache.
    torch_npu.npu_scatter_pa_kv_cache(
        key.contiguous(), value.contiguous(), cache[0], cache[1], slots, cache_mode="Norm"
    )


def _decode(device: Device, batch: Batch) -> Attend:
    arguments = {
        "block_table": device.field_of(batch, "block_table"),
        "context_lens": atb.host_lengths(batch.context_lens),
    }
    return partial(atb.attend_paged, torch_npu._npu_paged_attention, arguments)


class _FusedAttention:
    def __init__(self, device: Device) -> None:
        self._device = device

    def fresh(self, width: int, batch: Batch) -> Attend:
        """Heads are padded with zeros to `width`, which changes no score."""
        ends = batch.query_lens.cumsum().tolist()
        arguments = {"actual_seq_lengths": ends, "actual_seq_lengths_kv": ends} | self._masking(
            batch
        )

        def attend(inputs: AttentionInputs) -> None:
            extra = width - inputs.query.shape[2]
            query, key, value = (functional.pad(x, (0, extra)) if extra else x for x in inputs[:3])
            self._run(query, key.contiguous(), value.contiguous(), inputs, arguments)

        return attend

    def paged(self, batch: Batch) -> Attend:
        batch = batch.within_window()
        arguments = self._masking(batch) | {
            "actual_seq_lengths": batch.query_lens.cumsum().tolist(),
            "actual_seq_lengths_kv": batch.context_lens.tolist(),  # with a table, not cumulative
            "block_table": self._device.field_of(batch, "block_table"),
            "block_size": batch.block_size,
        }

        def attend(inputs: AttentionInputs) -> None:
            keys, values = (blocks.flatten(2) for blocks in inputs.cache)
            self._run(inputs.query, keys, values, inputs, arguments)

        return attend

    def _run(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        inputs: AttentionInputs,
        arguments: dict[str, Any],
    ) -> None:
        result, _ = torch_npu.npu_fused_infer_attention_score(
            query.contiguous(),
            key,
            value,
            num_heads=query.shape[1],
            num_key_value_heads=inputs.key.shape[1],
            scale=inputs.scale,
            input_layout="TND",
            **arguments,
        )
        inputs.out.copy_(result[..., : inputs.out.shape[2]])

    def _masking(self, batch: Batch) -> dict[str, Any]:
        if not batch.causal:
            return {"sparse_mode": _NO_MASK}
        if batch.window is None:
            return {"sparse_mode": _CAUSAL_FROM_THE_END, "atten_mask": self._mask}
        band = {"pre_tokens": batch.window - 1, "next_tokens": 0}
        return {"sparse_mode": _BAND, "atten_mask": self._mask, **band}

    @cached_property
    def _mask(self) -> Tensor:
        hidden = torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.int8, device="cpu").triu_(1)
        return hidden.to(self._device.torch_device)
