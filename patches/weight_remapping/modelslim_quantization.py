from typing import Any

from ascend_overlay.patches.vllm_classes import members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_NAME = "ascend"


def _register(register_quantization_config: Any) -> None:
    from ascend_overlay.runner.modelslim.config import ModelSlimConfig

    register_quantization_config(_NAME)(ModelSlimConfig)


def _probe() -> Evidence:
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    is_known = _NAME in QUANTIZATION_METHODS
    return Evidence(not is_known, f"vLLM knows the method {_NAME}: {is_known}")


PATCH = Patch(
    id="modelslim-quantization",
    family=Family.WEIGHT_REMAPPING,
    kind=Kind.REGISTER,
    targets={
        f"vllm.model_executor.layers.quantization:register_quantization_config[{_NAME}]": _register
    },
    versions=">=0.34.0",
    reason="`--quantization ascend` is unknown, and no layer can hold ModelSlim's int8 or int4.",
    remove_when="vLLM has a method for ModelSlim's schemes, with kernels for Ascend.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own methods."),
    probe=_probe,
    relies_on=members(
        "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts",
        "global_num_experts",
        "moe_config",
    ),
)
