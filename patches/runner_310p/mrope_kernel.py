from typing import Any

from ascend_overlay.patches.vllm_classes import members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_ROTARY = "vllm.model_executor.layers.rotary_embedding"


def _register(register_oot: Any) -> None:
    from ascend_overlay.runner.layers.mrope import DeviceMRotaryEmbedding

    register_oot(DeviceMRotaryEmbedding)


def _probe() -> Evidence:
    import torch
    from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

    from ascend_overlay.patches import layer_probing as probing

    with probing.on_our_platform():
        layer = MRotaryEmbedding(64, 64, 8, 10000.0, True, torch.float32, [8, 12, 12])
        positions, (query, key) = torch.zeros(3, 2, dtype=torch.int64), torch.ones(2, 2, 64)
        found = probing.launches(lambda: layer(positions, query, key))
    return probing.takes_several_launches("M-RoPE", list(dict.fromkeys(found)))


PATCH = Patch(
    id="mrope-kernel",
    family=Family.RUNNER_310P,
    kind=Kind.REGISTER,
    targets={f"{_ROTARY}.mrope:MRotaryEmbedding.register_oot[MRotaryEmbedding]": _register},
    versions=">=0.34.0",
    reason=(
        "Qwen's vision-language models and Qwen3.5 look up M-RoPE's angles and rotate in a chain "
        "of launches in every layer."
    ),
    remove_when="vLLM's M-RoPE has an implementation for Ascend.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own layers."),
    probe=_probe,
    relies_on=(
        *members(f"{_ROTARY}.base:RotaryEmbeddingBase", "is_neox_style", "rotary_dim"),
        *members(f"{_ROTARY}.mrope:MRotaryEmbedding", "mrope_interleaved", "mrope_section"),
    ),
    indispensable=False,
)
