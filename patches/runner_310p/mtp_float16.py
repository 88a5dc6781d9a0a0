from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_LAYER = "vllm.model_executor.models.deepseek_v2:DeepseekV2DecoderLayer"
_MTP_LAYER = "vllm.model_executor.models.deepseek_mtp:DeepSeekMultiTokenPredictorLayer"


def _begin_a_residual_stream(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.mtp_block.layer_idx = 0  # which from here on only decides that scaling

    return __init__


def _probe() -> Evidence:
    import torch
    from vllm.model_executor.models import deepseek_mtp
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2DecoderLayer

    from ascend_overlay.patches.probing import replaced

    layer = SimpleNamespace(
        layer_idx=61,
        routed_scaling_factor=2.0,
        use_mha=False,
        use_sequence_parallel_moe=False,
        input_layernorm=torch.clone,
        self_attn=lambda positions, states, scaling: states,
        post_attention_layernorm=lambda states, residual: (states, residual),
        mlp=torch.clone,
    )
    sizes = SimpleNamespace(hidden_size=1, rms_norm_eps=1e-6)
    draft = SimpleNamespace(draft_model_config=SimpleNamespace(hf_config=sizes))
    with (
        replaced(deepseek_mtp, "DeepseekV2DecoderLayer", lambda *_, **__: layer),
        replaced(deepseek_mtp, "RMSNorm", torch.nn.Identity),
        replaced(deepseek_mtp, "SharedHead", torch.nn.Identity),
    ):
        config = SimpleNamespace(speculative_config=draft, quant_config=None)
        deepseek_mtp.DeepSeekMultiTokenPredictorLayer(config, "model.layers.61")
    ones = torch.ones(1, 1, dtype=torch.float16)
    added, residual = map(float, DeepseekV2DecoderLayer.forward(layer, ones[0], ones, None))
    return Evidence(
        added != residual, f"attention is scaled by {added}, the residual by {residual}"
    )


PATCH = Patch(
    id="mtp-float16",
    family=Family.RUNNER_310P,
    kind=Kind.WRAP,
    targets={f"{_MTP_LAYER}.__init__": _begin_a_residual_stream},
    versions=">=0.34.0",
    reason=(
        "In float16, DeepSeek's MTP layer makes other drafts than it was trained to, and fewer are "
        "accepted. vLLM scales each layer's output down there, and the residual stream only in "
        "layer 0, but an MTP layer begins a stream of its own."
    ),
    remove_when="DeepSeek's decoder layer scales every residual stream that it begins.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "On a GPU, DeepSeek runs in bfloat16."),
    probe=_probe,
    relies_on=(f"{_LAYER}.forward", f"{_LAYER}.layer_idx", f"{_MTP_LAYER}.mtp_block"),
    indispensable=False,
)
