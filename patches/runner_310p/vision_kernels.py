from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register(register_oot: Any) -> None:
    from ascend_overlay.runner.layers.mm_encoder_attention import DeviceEncoderAttention

    register_oot(DeviceEncoderAttention)


def _probe() -> Evidence:
    from unittest import mock

    import torch
    from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention

    from ascend_overlay.patches import layer_probing as probing

    with probing.on_our_platform():
        layer, x = MMEncoderAttention(num_heads=1, head_size=64), torch.ones(1, 6, 1, 64)
        probing.bind_kernels(layer)
        cu_seqlens = torch.tensor([0, 2, 4, 6], dtype=torch.int32)
        functional = torch.nn.functional
        name = "scaled_dot_product_attention"
        with mock.patch.object(functional, name, wraps=getattr(functional, name)) as attention:
            probing.launches(lambda: layer(x, x, x, cu_seqlens))
    count = attention.call_count
    return Evidence(count > 0, f"calls of torch's fused attention for 3 images: {count}")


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
