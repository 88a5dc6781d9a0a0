"""The functions that the stand-in `torch_npu` offers."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ascend_overlay.simulator import formats
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.kernels import cache, flash_attention, layers, paged_attention
from ascend_overlay.simulator.refusals import Refusal, named
from ascend_overlay.simulator.settings import MISSING_OPS

Function = Callable[..., Any]

_KERNELS: tuple[Function, ...] = (
    cache._npu_reshape_and_cache,
    flash_attention._npu_flash_attention,
    flash_attention._npu_flash_attention_v3,
    layers.npu_add_rms_norm,
    layers.npu_apply_rotary_pos_emb,
    layers.npu_rms_norm,
    layers.npu_swiglu,
    paged_attention._npu_paged_attention,
    paged_attention._npu_paged_attention_splitfuse,
    paged_attention._npu_paged_attention_splitfuse_v2,
)


def npu_fusion_attention(*args: Any, **kwargs: Any) -> NoReturn:
    """transformers imports this name as soon as it finds a torch_npu."""
    raise Refusal("this operator is not simulated")


def exported() -> dict[str, Function]:
    functions: list[Function] = [
        formats.empty_with_format,
        formats.get_npu_format,
        formats.npu_format_cast,
        npu_fusion_attention,
        *(_launcher(kernel) for kernel in _KERNELS if kernel.__name__ in CARD.chip.operators),
    ]
    return {function.__name__: named(function.__name__, function) for function in functions}


def _launcher(kernel: Function) -> Function:
    name = kernel.__name__

    @functools.wraps(kernel)
    def launch(*args: Any, **kwargs: Any) -> Any:
        if name in CARD.settings.missing_ops:
            raise Refusal(
                f"the installed kernel library lacks this operator, as {MISSING_OPS} says"
            )
        # Under a caller's `with torch.device("npu")`, our temporaries would land on the device.
        with torch._C.DisableTorchFunction():
            result = kernel(*args, **kwargs)
        TALLY.launches[name] += 1
        return result

    return launch
