from typing import Any

from ascend_overlay.patches.probing import has_layer
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register(register_oot: Any) -> None:
    from ascend_overlay.runner.delta_layer import DeviceGatedDeltaNet

    register_oot(DeviceGatedDeltaNet)


def _probe() -> Evidence:
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

    return has_layer(QwenGatedDeltaNetAttention)


PATCH = Patch(
    id="delta-kernels",
    family=Family.RUNNER_310P,
    kind=Kind.REGISTER,
    targets={
        "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:"
        "QwenGatedDeltaNetAttention.register_oot[QwenGatedDeltaNetAttention]": _register
    },
    versions=">=0.34.0",
    reason=(
        "Qwen3-Next and Qwen3.5 die at their first step: their linear attention is written in "
        "Triton."
    ),
    remove_when="vLLM's gated delta layer runs without Triton or a CPU build.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own layers."),
    probe=_probe,
)
