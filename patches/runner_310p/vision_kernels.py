from typing import Any

from ascend_overlay.patches.probing import has_layer
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register(register_oot: Any) -> None:
    from ascend_overlay.runner.vision_layer import DeviceEncoderAttention

    register_oot(DeviceEncoderAttention)


def _probe() -> Evidence:
    from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention

    return has_layer(MMEncoderAttention)


PATCH = Patch(
    id="vision-kernels",
    family=Family.RUNNER_310P,
    kind=Kind.REGISTER,
    targets={
        "vllm.model_executor.layers.attention.mm_encoder_attention:"
        "MMEncoderAttention.register_oot[MMEncoderAttention]": _register
    },
    versions=">=0.34.0",
    reason=(
        "A vision encoder calls torch's fused attention once for each image or window, which has "
        "no kernel on the 310P."
    ),
    remove_when="vLLM's encoder attention has an implementation for Ascend.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own layers."),
    probe=_probe,
)
