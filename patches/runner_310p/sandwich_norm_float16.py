from types import SimpleNamespace
from typing import Any

from ascend_overlay.patches.vllm_classes import members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_LAYER = "vllm.model_executor.models.openpangu:OpenPanguDecoderLayer"


def _leave_the_residual(layer: Any) -> None:
    if layer.sandwich_norm:
        layer.routed_scaling_factor = 1.0  # the experts have a copy of their own


def _probe() -> Evidence:
    import torch
    from vllm.model_executor.models.openpangu import OpenPanguDecoderLayer

    layer = SimpleNamespace(
        layer_idx=0,
        routed_scaling_factor=2.0,
        sandwich_norm=True,
        input_layernorm=torch.clone,
        self_attn=lambda positions, hidden_states: hidden_states,
        post_attention_layernorm=torch.sign,  # an RMS norm of one value
        pre_mlp_layernorm=lambda states, residual: (states, residual),
        mlp=torch.clone,
        post_mlp_layernorm=torch.sign,
    )
    ones = torch.ones(1, 1, dtype=torch.float16)
    added, residual = map(float, OpenPanguDecoderLayer.forward(layer, ones[0], ones, None))
    return Evidence(added != residual, f"a layer is scaled by {added}, the residual by {residual}")


PATCH = Patch(
    id="sandwich-norm-float16",
    family=Family.RUNNER_310P,
    kind=Kind.INSTANCE,
    targets={f"{_LAYER}.__init__[routed_scaling_factor]": _leave_the_residual},
    versions=">=0.34.0",
    reason=(
        "In float16, an openPangu MoE with `sandwich_norm` gives wrong text. Against overflow, "
        "vLLM divides the residual stream and each layer's output, but a norm then restores the "
        "output."
    ),
    remove_when="openPangu's decoder layer leaves the residual stream alone if it has such norms.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "On a GPU, openPangu runs in bfloat16."),
    probe=_probe,
    relies_on=members(_LAYER, "forward", "routed_scaling_factor", "sandwich_norm"),
)
