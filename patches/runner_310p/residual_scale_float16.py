from types import SimpleNamespace
from typing import Any

from ascend_overlay.patches.vllm_classes import members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_DEEPSEEK = "vllm.model_executor.models.deepseek_v2:DeepseekV2DecoderLayer"
_PANGU = "vllm.model_executor.models.openpangu:OpenPanguDecoderLayer"


def _divide_all_or_nothing(layer: Any) -> None:
    # A sandwich norm restores each block's output. Without MLA, only a dense MLP's is divided.
    if (
        getattr(layer, "sandwich_norm", False)
        or getattr(layer, "use_mha", False)
        or _lacks_shared_experts()  # the experts' output is divided only if it has a shared part
    ):
        layer.routed_scaling_factor = 1.0  # the experts have a copy of their own


def _lacks_shared_experts() -> bool:
    from vllm.config import get_current_vllm_config

    config = get_current_vllm_config().model_config.hf_text_config
    return getattr(config, "n_shared_experts", 1) is None


def _probe() -> Evidence:
    from unittest import mock

    import torch
    from vllm.model_executor.models import openpangu

    config = SimpleNamespace(
        hidden_size=1,
        intermediate_size=1,
        num_attention_heads=1,
        num_hidden_layers=1,
        hidden_act="silu",
        rms_norm_eps=1e-6,
        routed_scaling_factor=2.0,
        sandwich_norm=True,
    )
    parts = "OpenPanguEmbeddedAttention", "OpenPanguMLP", "RMSNorm", "get_tp_group"
    with mock.patch.multiple(openpangu, **dict.fromkeys(parts, mock.DEFAULT)):
        layer = openpangu.OpenPanguDecoderLayer(config, "model.layers.0", mock.Mock())
    layer.input_layernorm = layer.mlp = torch.clone
    layer.self_attn = lambda positions, hidden_states: hidden_states
    layer.post_attention_layernorm = layer.post_mlp_layernorm = torch.sign  # one value's RMS norm
    layer.pre_mlp_layernorm = lambda states, residual: (states, residual)
    ones = torch.ones(1, 1, dtype=torch.float16)
    added, residual = map(float, layer(ones[0], ones, None))
    return Evidence(added != residual, f"a layer is scaled by {added}, the residual by {residual}")


PATCH = Patch(
    id="residual-scale-float16",
    family=Family.RUNNER_310P,
    kind=Kind.INSTANCE,
    targets={
        f"{layer}.__init__[routed_scaling_factor]": _divide_all_or_nothing
        for layer in (_DEEPSEEK, _PANGU)
    },
    versions=">=0.34.0",
    reason=(
        "In float16, an openPangu MoE with `sandwich_norm` gives wrong text, and so does a "
        "DeepSeek without MLA, or either with no shared experts. Against overflow, vLLM divides "
        "the residual stream and all that is added to it by `routed_scaling_factor`, but in these "
        "models it misses a part."
    ),
    remove_when="Those decoder layers divide all of these parts, or none.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "On a GPU, these models run in bfloat16."),
    probe=_probe,
    relies_on=(
        *members(_DEEPSEEK, "forward", "routed_scaling_factor", "use_mha"),
        *members(_PANGU, "forward", "routed_scaling_factor", "sandwich_norm"),
    ),
)
