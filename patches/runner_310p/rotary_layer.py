from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.probing import reaches_rotary_kernel
from ascend_overlay.patches.vllm_classes import members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _prefer_kernel(original: Callable[..., Any]) -> Callable[..., Any]:
    def forward_native(self: Any, positions: Any, query: Any, key: Any = None) -> Any:
        from ascend_overlay.runner.layers.ir_ops import rotary, takes_rotary

        arguments = positions, query, key, self.head_size, self.cos_sin_cache, self.is_neox_style
        if takes_rotary(*arguments):
            return rotary(*arguments)
        return original(self, positions, query, key)

    return forward_native


def _probe() -> Evidence:
    import torch
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        layer = RotaryEmbedding(64, 64, 8, 10000.0, True, torch.float32)
    return reaches_rotary_kernel(
        lambda: layer.forward_native(torch.arange(2), *torch.ones(2, 2, 64))
    )


# On the base class: registering a layer goes by exact name, and would miss every scaled variant.
PATCH = Patch(
    id="rotary-layer",
    family=Family.RUNNER_310P,
    kind=Kind.WRAP,
    targets={
        "vllm.model_executor.layers.rotary_embedding.base:RotaryEmbedding.forward_native": (
            _prefer_kernel
        )
    },
    versions=">=0.34.0,<0.35.0",
    reason=(
        "vLLM's own models rotate query and key in a chain of launches, not torch_npu's one, and "
        "this release has no rotary operator to register with."
    ),
    remove_when="Support for vLLM 0.34 ends.",
    upstream=Upstream(UpstreamState.FIXED, "vLLM 0.35 has the operator that rotary-kernel uses."),
    probe=_probe,
    relies_on=(
        "vllm.forward_context:ForwardContext.additional_kwargs",
        *members(
            "vllm.model_executor.layers.rotary_embedding.base:RotaryEmbedding",
            "cos_sin_cache",
            "head_size",
            "is_neox_style",
        ),
    ),
    indispensable=False,
)
