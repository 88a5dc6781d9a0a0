from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.vllm_classes import STATIC_FORWARD_CONTEXT
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_NAME = "DeepseekV4ForCausalLM"
_CLASSES = {_NAME: f"model:{_NAME}", "DeepSeekV4MTPModel": "mtp:DeepseekV4MTP"}
_REGISTRY = "vllm.model_executor.models.registry:ModelRegistry"


def _registering(name: str) -> Callable[[Any], None]:
    path = f"ascend_overlay.runner.models.deepseek_v4.{_CLASSES[name]}"
    return lambda registry: registry.register_model(name, path)


def _probe() -> Evidence:
    from vllm.model_executor.models.registry import ModelRegistry

    from ascend_overlay.patches import layer_probing as probing

    with probing.on_our_platform():
        module = ModelRegistry.models[_NAME].load_model_cls().__module__
    is_for_others = not {"nvidia", "amd", "xpu", "cpu"}.isdisjoint(module.split("."))
    return Evidence(is_for_others, f"our platform gets the model of {module}")


PATCH = Patch(
    id="deepseek-v4",
    family=Family.RUNNER_310P,
    kind=Kind.REGISTER,
    targets={f"{_REGISTRY}[{name}]": _registering(name) for name in _CLASSES},
    versions=">=0.34.0",
    reason=(
        "DeepSeek-V4 cannot be built: vLLM gives an out-of-tree platform its code for NVIDIA's "
        "GPUs, and its code for CPUs calls compiled kernels on an FP8 cache."
    ),
    remove_when="vLLM has a DeepSeek-V4 that is written for no one platform.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own models."),
    probe=_probe,
    relies_on=(
        STATIC_FORWARD_CONTEXT,
        "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts.hash_indices_table",
    ),
)
