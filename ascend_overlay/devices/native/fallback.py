"""Which kernels a model needs, and plain torch as the last candidate for each."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Candidate, ExpertKernel, LinearKernel, MatrixKernel
from ascend_overlay.devices.native import layers as plain
from ascend_overlay.devices.native import mamba as plain_recurrent
from ascend_overlay.devices.native import moe as plain_experts
from ascend_overlay.devices.native import quantized as plain_quantized
from ascend_overlay.devices.native.attention import PlainAttention, Softmax
from ascend_overlay.devices.native.blocks import PLAIN_BLOCKS
from ascend_overlay.devices.native.grouping import Grouping
from ascend_overlay.devices.native.mla import PlainLatentAttention, PlainSelection
from ascend_overlay.devices.shapes import ModelShape, Scheme

NAME = "torch"
_MAX_INDEXER_SCORES = 2**25  # over all heads
_QUANTIZED: dict[Scheme, Callable[..., Tensor]] = {
    Scheme.STATIC: plain_quantized.static,
    Scheme.DYNAMIC: plain_quantized.dynamic,
    Scheme.WEIGHT_ONLY: plain_quantized.weight_only,
    Scheme.INT4: partial(plain_quantized.unpacking, plain_quantized.dynamic),
    Scheme.DYNAMIC_EXPERTS: plain_quantized.dynamic_experts,
}


def ending_in_plain_torch(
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
        kernels["convolve"] = partial(plain_recurrent.convolve, device, shape.recurrent.conv_width)
        kernels["scan_decode"] = partial(plain_recurrent.scan_decode, device)
        kernels["scan_prefill"] = partial(plain_recurrent.scan_prefill, device)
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
        apply = partial(plain_experts.through_experts, plain_experts.matmul_in_turn, plain.swiglu)
        kernels["experts"] = ExpertKernel(_as_it_is, apply, _as_it_is)
    for scheme, product in _QUANTIZED.items():
        if scheme in shape.schemes:
            kernels[str(scheme)] = MatrixKernel(_as_it_is, product)
    return kernels


def _attention(
    device: Device, shape: ModelShape, softmax: Softmax, max_scores: int
) -> dict[str, Any]:
    def grouping(row_size: int, most: int = max_scores) -> Grouping:
        return Grouping(device, shape.dtype, row_size, most)

    kernels: dict[str, Any] = {}
    attention = PlainAttention(grouping(shape.num_kv_heads * shape.head_size), softmax)
    if shape.paged or shape.latent:
        kernels["blocks"] = PLAIN_BLOCKS  # first, as the others may read through it
    if shape.paged:
        kernels["write_cache"] = device.write_cache_plainly
        kernels |= dict.fromkeys(("decode", "prefill", "chunked_prefill"), attention)
        if shape.int8_cache:
            kernels["int8_attention"] = attention
    if shape.window:
        kernels["windowed"] = attention
    if shape.encoder:
        row_size = shape.encoder.heads * shape.encoder.head_size
        kernels["bidirectional"] = PlainAttention(grouping(row_size), softmax)
    if shape.latent:
        latent = PlainLatentAttention(grouping(sum(shape.latent), min(max_scores, 2**22)), softmax)
        if shape.int8_cache:
            kernels["int8_latent_attention"] = latent
        if indexer := shape.indexer:
            scoring = grouping(indexer.head_size, _MAX_INDEXER_SCORES // indexer.heads)
            kernels["select_tokens"] = PlainSelection(scoring, indexer.top_k)
            kernels["sparse_attention"] = latent
        else:
            kernels |= dict.fromkeys(("latent_decode", "latent_prefill"), latent)
            kernels["expanded_prefill"] = attention
    return kernels


def _as_it_is(weight: Any) -> Any:
    return weight
