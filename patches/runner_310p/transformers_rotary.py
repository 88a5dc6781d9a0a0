from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.probing import reaches_rotary_kernel
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _prefer_kernel(original: Callable[..., Any]) -> Callable[..., Any]:
    def apply_rotary_pos_emb(q: Any, k: Any, cos: Any, sin: Any, *args: Any, **kwargs: Any) -> Any:
        from ascend_overlay.runner.layers.ir_ops import (
            takes_transformers_rotary,
            transformers_rotary,
        )

        if not args and not kwargs and takes_transformers_rotary(q, k, cos):
            return transformers_rotary(q, k, cos, sin)
        return original(q, k, cos, sin, *args, **kwargs)

    return apply_rotary_pos_emb


def _probe() -> Evidence:
    import torch
    from transformers.models.llama import modeling_llama
    from vllm.config import DeviceConfig, VllmConfig
    from vllm.forward_context import set_forward_context

    tensors = *torch.ones(2, 1, 1, 2, 64), *torch.ones(2, 1, 2, 64)
    with set_forward_context(None, VllmConfig(device_config=DeviceConfig("cpu"))):
        return reaches_rotary_kernel(lambda: modeling_llama.apply_rotary_pos_emb(*tensors))


PATCH = Patch(
    id="transformers-rotary",
    family=Family.RUNNER_310P,
    kind=Kind.WRAP,
    targets={
        f"transformers.models.{model}.modeling_{model}:apply_rotary_pos_emb": _prefer_kernel
        for model in ("llama", "qwen2", "qwen3")
    },
    versions=">=0.34.0",
    reason=(
        "Models on the Transformers backend, which from vLLM 0.35 means Llama and Qwen2, rotate "
        "query and key in a chain of launches, not torch_npu's one. Outside vLLM's forward pass "
        "the original runs."
    ),
    remove_when="The Transformers backend routes rotary embedding through vLLM's operator.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "The backend already does so for norms."),
    probe=_probe,
    indispensable=False,
)
