"""What the overlay is timed against, on its device and in its dtype: transformers, and the model's
matmuls alone. These run in a child that has the overlay on, which is what opens a card.
"""

import copy
import time
from functools import cache, lru_cache
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from tests.support.models import SMOLLM2


@cache
def _device() -> Any:
    from ascend_overlay.devices.selection import current_device

    current_device().open(0)
    return current_device()


@cache
def _model() -> Any:
    disable_progress_bar()
    dtype = _device().auto_dtypes[0]
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype).to(_device().torch_device)


def _now() -> float:
    _device().synchronize()
    return time.perf_counter()


def describe() -> str:
    return f"{_device().name}, {_model().dtype}, {torch.get_num_threads()} threads"


@lru_cache(1)
@torch.no_grad()
def _cache_of(prompts: tuple[tuple[int, ...], ...]) -> Any:
    inputs = torch.tensor(prompts, device=_model().device)
    return _model().model(inputs, use_cache=True).past_key_values


def token_times(prompts: list[list[int]], new_tokens: int, cached: bool = False) -> list[float]:
    """When `generate` began, and when it had the scores of each token.

    With `cached`, all but each prompt's last token are computed before that, and only once.
    """
    inputs = torch.tensor(prompts, device=_model().device)
    past = copy.deepcopy(_cache_of(tuple(tuple(x[:-1]) for x in prompts))) if cached else None
    times = [_now()]

    def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(_now())
        return scores

    _model().generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        past_key_values=past,
        do_sample=False,
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        logits_processor=[note_time],
    )
    return times


@cache
def _matrices() -> tuple[Any, list[torch.Tensor]]:
    """Fused as vLLM fuses them, and laid out for the device's first choice of kernel."""
    from ascend_overlay.devices.ops.linear import LINEAR
    from ascend_overlay.devices.shapes import RowShape
    from ascend_overlay.devices.verification.confirm import FirstCandidates

    model = _model()
    groups = [[model.lm_head]]
    for attention, mlp in ((layer.self_attn, layer.mlp) for layer in model.model.layers):
        groups += [attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]
        groups += [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]
    shape = RowShape(model.dtype, model.config.hidden_size)
    kernel = FirstCandidates(_device()).resolve(LINEAR, shape)
    fused = (torch.cat([part.weight.detach() for part in group]) for group in groups)
    return kernel, [kernel.prepack(weight) for weight in fused]


@torch.inference_mode()
def matmul_speed(batch: int, steps: int) -> float:
    kernel, matrices = _matrices()
    like = _model().lm_head.weight
    inputs = {width: like.new_ones(batch, width) for width in {x.shape[1] for x in matrices}}
    start = _now()
    for weight in matrices * steps:
        kernel.apply(inputs[weight.shape[1]], weight, None)
    return batch * steps / (_now() - start)
