"""The functions that the stand-in `torch_npu` offers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ascend_overlay.simulator import formats, memory
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.graphs import recorded
from ascend_overlay.simulator.kernels import (
    cache,
    delta_rule,
    experts,
    flash_attention,
    fused_attention,
    latent_attention,
    layers,
    paged_attention,
    quantized,
)
from ascend_overlay.simulator.refusals import Refusal, named, require
from ascend_overlay.simulator.settings import MISSING_OPS

Function = Callable[..., Any]

_KERNELS: tuple[Function, ...] = (
    cache._npu_reshape_and_cache,
    cache.npu_scatter_pa_kv_cache,
    delta_rule.npu_recurrent_gated_delta_rule,
    experts.npu_grouped_matmul,
    experts.npu_moe_init_routing_v2,
    experts.npu_moe_token_unpermute,
    flash_attention._npu_flash_attention,
    flash_attention._npu_flash_attention_unpad,
    flash_attention._npu_flash_attention_v3,
    fused_attention.npu_fused_infer_attention_score,
    latent_attention.npu_lightning_indexer,
    latent_attention.npu_sparse_flash_attention,
    layers.npu_add_rms_norm,
    layers.npu_apply_rotary_pos_emb,
    layers.npu_rms_norm,
    layers.npu_swiglu,
    paged_attention._npu_paged_attention,
    paged_attention._npu_paged_attention_splitfuse,
    paged_attention._npu_paged_attention_splitfuse_v2,
    quantized.npu_dynamic_quant,
    quantized.npu_matmul_compress_dequant,
    quantized.npu_quant_grouped_matmul_dequant,
    quantized.npu_quant_matmul,
    quantized.npu_quantize,
    quantized.npu_weight_quant_batchmatmul,
)
# A wrong kernel misreads the first of these that it takes.
_MISREAD = ("sin", "query", "value", "input", "x1", "x", "permuted_tokens")


def npu_fusion_attention(*args: Any, **kwargs: Any) -> NoReturn:
    """transformers imports this name as soon as it finds a torch_npu."""
    raise Refusal("this operator is not simulated")


def exported() -> dict[str, Function]:
    functions: list[Function] = [
        recorded(formats.copy_memory_),
        formats.empty_with_format,
        formats.get_npu_format,
        formats.npu_change_data_ptr,
        recorded(formats.npu_format_cast),
        npu_fusion_attention,
        *map(_launcher, _KERNELS),
    ]
    return {function.__name__: named(function.__name__, function) for function in functions}


def _launcher(kernel: Function) -> Function:
    name = kernel.__name__

    @recorded
    @functools.wraps(kernel)
    def launch(*args: Any, **kwargs: Any) -> Any:
        require(name in CARD.chip.operators, f"the {CARD.chip.device_name} lacks this operator")
        if name in CARD.settings.missing_ops:
            raise Refusal(
                f"the installed kernel library lacks this operator, as {MISSING_OPS} says"
            )
        # Under a caller's `with torch.device("npu")`, our temporaries would land on the device.
        with torch._C.DisableTorchFunction():
            if name in CARD.settings.wrong_ops:
                args, kwargs = (), _without_last_tile(kernel, *args, **kwargs)
            result = kernel(*args, **kwargs)
        TALLY.launched(name)
        return result

    return launch


def _without_last_tile(kernel: Function, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments as a kernel sees them that misses the last 16 values of one input."""
    given = inspect.signature(kernel).bind(*args, **kwargs).arguments
    name = next(name for name in _MISREAD if name in given)
    listed = isinstance(given[name], list)
    tensor = given[name][0] if listed else given[name]
    values = memory.host_alias(tensor).clone(memory_format=torch.contiguous_format)
    values.view(-1)[-16:] = 0
    return given | {name: [memory.adopt(values)] if listed else memory.adopt(values)}
