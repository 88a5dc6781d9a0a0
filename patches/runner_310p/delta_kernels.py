from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register(register_oot: Any) -> None:
    from ascend_overlay.runner.layers.gdn import DeviceGatedDeltaNet

    register_oot(DeviceGatedDeltaNet)


def _probe() -> Evidence:
    import torch
    from transformers import Qwen3NextConfig
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

    from ascend_overlay.patches import layer_probing as probing

    sizes = Qwen3NextConfig(hidden_size=64, linear_num_key_heads=1, linear_num_value_heads=1)
    with probing.on_our_platform() as config:
        layer = QwenGatedDeltaNetAttention(sizes, config, prefix="layers.0.linear_attn")
        x = torch.ones(probing.TOKENS, 64)
        return probing.fails_in(
            "a gated delta layer", lambda: probing.prefill(config, layer, x), *probing.TRITON_SCANS
        )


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
