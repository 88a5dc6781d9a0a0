"""Which kernels a model needs, and plain torch as the last candidate for each."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Candidate, ExpertKernel, LinearKernel, QuantKernel
from ascend_overlay.devices.native import layers as plain
from ascend_overlay.devices.native import mamba as native_mamba
from ascend_overlay.devices.native import moe as native_moe
from ascend_overlay.devices.native import quantized as native_quantized
from ascend_overlay.devices.native.attention import NativeAttention, Softmax
from ascend_overlay.devices.native.blocks import NATIVE_BLOCKS
from ascend_overlay.devices.native.grouping import Grouping
from ascend_overlay.devices.native.mla import NativeIndexer, NativeMLA
from ascend_overlay.devices.shapes import ModelShape, Scheme

NAME = "torch"
_MAX_INDEXER_SCORES = 2**25  # over all heads
_QUANTIZED: dict[Scheme, Callable[..., Tensor]] = {
    Scheme.STATIC: native_quantized.static,
    Scheme.DYNAMIC: native_quantized.dynamic,
    Scheme.WEIGHT_ONLY: native_quantized.weight_only,
    Scheme.INT4: partial(native_quantized.unpacking, native_quantized.dynamic),
    Scheme.DYNAMIC_EXPERTS: native_quantized.dynamic_experts,
}


def with_native_fallback(
    preferred: Mapping[str, Sequence[Candidate]],
    device: Device,
    shape: ModelShape,
    softmax: Softmax,
    max_scores: int,
) -> dict[str, list[Candidate]]:
    """`max_scores` bounds one head's scores in a call. Unneeded kernels are left out."""
    kernels = _layers(shape) | _attention(device, shape, softmax, max_scores)
    if not device.is_host:
        kernels["row_max_abs"] = plain.row_max_abs
    if "long_prefill" in preferred and shape.paged:
        kernels["long_prefill"] = kernels["chunked_prefill"]
    if shape.recurrent:
        kernels["convolve"] = partial(native_mamba.convolve, device, shape.recurrent.conv_width)
        kernels["scan_decode"] = partial(native_mamba.scan_decode, device)
        kernels["scan_prefill"] = partial(native_mamba.scan_prefill, device)
    return {
        role: [*preferred.get(role, []), Candidate(NAME, kernel)]
        for role, kernel in kernels.items()
    }


def _layers(shape: ModelShape) -> dict[str, Any]:
    kernels = {
        "linear": LinearKernel(_as_it_is, functional.linear),
        "rms_norm": plain.rms_norm,
        "add_rms_norm": plain.add_rms_norm,
        "swiglu": plain.swiglu,
        "rotary": plain.rotary,
    }
    if shape.experts:
        apply = partial(native_moe.apply_experts, native_moe.matmul_per_expert, plain.swiglu)
        kernels["experts"] = ExpertKernel(_as_it_is, apply, _as_it_is)
    for scheme, product in _QUANTIZED.items():
        if scheme in shape.schemes:
            kernels[str(scheme)] = QuantKernel(_as_it_is, product)
    return kernels


def _attention(
    device: Device, shape: ModelShape, softmax: Softmax, max_scores: int
) -> dict[str, Any]:
    def grouping(row_size: int, most: int = max_scores) -> Grouping:
        return Grouping(device, shape.dtype, row_size, most)

    kernels: dict[str, Any] = {}
    attention = NativeAttention(grouping(shape.num_kv_heads * shape.head_size), softmax)
    if shape.paged or shape.latent:
        kernels["blocks"] = NATIVE_BLOCKS  # first, as the others may read through it
    if shape.paged:
        kernels["write_cache"] = device.write_cache_natively
        kernels |= dict.fromkeys(("decode", "prefill", "chunked_prefill"), attention)
        if shape.int8_cache:
            kernels["int8_attention"] = attention
    if shape.window:
        kernels["windowed"] = attention
    if shape.encoder:
        row_size = shape.encoder.heads * shape.encoder.head_size
        kernels["bidirectional"] = NativeAttention(grouping(row_size), softmax)
    if shape.latent:
        latent = NativeMLA(grouping(sum(shape.latent), min(max_scores, 2**22)), softmax)
        if shape.int8_cache:
            kernels["int8_latent_attention"] = latent
        if indexer := shape.indexer:
            scoring = grouping(indexer.head_size, _MAX_INDEXER_SCORES // indexer.heads)
            kernels["select_tokens"] = NativeIndexer(scoring, indexer.top_k)
            kernels["sparse_attention"] = latent
        else:
            kernels |= dict.fromkeys(("latent_decode", "latent_prefill"), latent)
            kernels["expanded_prefill"] = attention
    return kernels


def _as_it_is(weight: Any) -> Any:
    return weight
