from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from ascend_overlay.patches.vllm_classes import members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_RUNNER = "vllm.model_executor.layers.fused_moe.runner.moe_runner:MoERunner"
_DEEPSEEK = "vllm.model_executor.models.deepseek_v2:DeepseekV2DecoderLayer"
_PANGU = "vllm.model_executor.models.openpangu:OpenPangu"
_AXK1 = "vllm.model_executor.models.AXK1:AXK1DecoderLayer"


def _scale_the_routed_experts(original: Callable[..., Any]) -> Callable[..., Any]:
    def _maybe_apply_routed_scale_to_output(
        self: Any, shared_output: Any, fused_output: Any
    ) -> Any:
        if getattr(self, "residual_is_scaled_down", False):
            return original(self, shared_output, fused_output)
        # With no shared output to divide, vLLM multiplies the routed one in every dtype.
        return shared_output, original(self, None, fused_output)[1]

    return _maybe_apply_routed_scale_to_output


def _after_init(
    change: Callable[[Any], None], original: Callable[..., None]
) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        change(self)

    return __init__


def _keep_dividing(block: Any) -> None:
    block.experts.residual_is_scaled_down = True


def _keep_dividing_with_mla(layer: Any) -> None:
    if hasattr(layer.mlp, "experts") and not layer.use_mha:
        _keep_dividing(layer.mlp)


def _leave_the_residual(layer: Any) -> None:
    # A.X-K1 has a norm after its experts, so their output is never smaller.
    layer.routed_scaling_factor = 1.0


def _probe() -> Evidence:
    import torch
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    def total(dtype: torch.dtype) -> float:
        runner = SimpleNamespace(routed_scaling_factor=2.0)
        shared, routed = torch.ones(2, dtype=dtype)
        return float(sum(MoERunner._maybe_apply_routed_scale_to_output(runner, shared, routed)))

    half, full = total(torch.float16), total(torch.float32)
    return Evidence(half != full, f"the experts give {half} in float16, and {full} in float32")


PATCH = Patch(
    id="routed-scale-float16",
    family=Family.RUNNER_310P,
    kind=Kind.WRAP,
    targets={
        f"{_RUNNER}._maybe_apply_routed_scale_to_output": _scale_the_routed_experts,
        f"{_DEEPSEEK}.__init__": partial(_after_init, _keep_dividing_with_mla),
        f"{_PANGU}MoE.__init__": partial(_after_init, _keep_dividing),
        f"{_AXK1}.__init__": partial(_after_init, _leave_the_residual),
    },
    versions=">=0.34.0,<0.35.0",
    reason=(
        "In float16, GLM-4.5 and other models with shared experts give wrong text. Against "
        "overflow, vLLM divides the experts' output by `routed_scaling_factor` in every model, "
        "but only DeepSeek's and openPangu's layers divide the residual stream to match."
    ),
    remove_when="Support for vLLM 0.34 ends.",
    upstream=Upstream(UpstreamState.FIXED, "In 0.35 each model chooses a `RoutedScaleMode`."),
    probe=_probe,
    relies_on=(
        *members(_DEEPSEEK, "forward", "use_mha"),
        *members(_AXK1, "forward", "routed_scaling_factor"),
        f"{_PANGU}DecoderLayer.forward",
    ),
)
