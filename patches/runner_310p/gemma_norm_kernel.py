from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register(register_oot: Any) -> None:
    from ascend_overlay.runner.layers.gemma_norm import DeviceGemmaRMSNorm

    register_oot(DeviceGemmaRMSNorm)


def _probe() -> Evidence:
    import torch
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm

    from ascend_overlay.patches import layer_probing as probing

    with probing.on_our_platform():
        layer, x = GemmaRMSNorm(64).half(), torch.ones(2, 64, dtype=torch.float16)

        def run() -> None:
            probing.bind_kernels(layer)
            layer(x)

        found = probing.launches(run)
    return probing.takes_several_launches("GemmaRMSNorm", found)


PATCH = Patch(
    id="gemma-norm-kernel",
    family=Family.RUNNER_310P,
    kind=Kind.REGISTER,
    targets={
        "vllm.model_executor.layers.layernorm:GemmaRMSNorm.register_oot[GemmaRMSNorm]": _register
    },
    versions=">=0.34.0",
    reason=(
        "Each norm of Gemma, Qwen3-Next and Qwen3.5 takes a chain of launches: vLLM works out "
        "1 + weight in float32 at each call, which torch_npu's norms do not take."
    ),
    remove_when="vLLM's GemmaRMSNorm has an implementation for Ascend.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own layers."),
    probe=_probe,
    indispensable=False,
)
