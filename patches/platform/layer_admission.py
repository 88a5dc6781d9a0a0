from collections.abc import Callable
from functools import partial
from typing import Any

from ascend_overlay.errors import OverlayError
from ascend_overlay.patches.vllm_classes import ATTENTION, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_LAYERS = "vllm.model_executor.layers"
_CLASSES = (
    ATTENTION,
    f"{_LAYERS}.attention.mm_encoder_attention:MMEncoderAttention",
    f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention",
    f"{_LAYERS}.mamba.mamba_mixer2:MambaMixer2",
    f"{_LAYERS}.mla:MultiHeadLatentAttentionWrapper",
)


def _note_options(original: Callable[..., Any]) -> Callable[..., Any]:
    def build(*args: Any, **kwargs: Any) -> Any:
        from ascend_overlay.runner.admission.options import note_options

        made = original(*args, **kwargs)  # None, from a constructor
        note_options(args[0] if made is None else made, original, args, kwargs)
        return made

    return build


def _admit(original: Callable[..., Any]) -> Callable[..., Any]:
    def initialize_model(vllm_config: Any, **kwargs: Any) -> Any:
        from ascend_overlay.runner.admission.check import build_and_admit

        model_config = kwargs.get("model_config") or vllm_config.model_config
        return build_and_admit(partial(original, vllm_config, **kwargs), vllm_config, model_config)

    return initialize_model


def _probe() -> Evidence:
    import torch
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.model_loader import utils

    from ascend_overlay.patches import layer_probing as probing

    class Model(torch.nn.Module):
        def __init__(self, vllm_config: Any, prefix: str) -> None:
            super().__init__()
            self.attn = Attention(2, 64, 1.0, prefix="attn", made_up=True)

    with probing.on_our_platform(probing.qwen3()) as config:
        try:
            utils.initialize_model(config, model_class=Model)
        except OverlayError as error:
            return Evidence("made_up" not in str(error), "an unknown option is refused")
    return Evidence(True, "a model is built with an option of attention that nothing reads")


PATCH = Patch(
    id="layer-admission",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={
        **{f"{name}.__init__": _note_options for name in _CLASSES},
        f"{_LAYERS}.fused_moe.layer:FusedMoEFactory": _note_options,
        "vllm.model_executor.model_loader.utils:initialize_model": _admit,
    },
    versions=">=0.34.0",
    reason=(
        "A model with a layer or an option that the device's kernels do not implement would give "
        "wrong text, with no error. The patch notes each layer's arguments, and checks them before "
        "the weights are read."
    ),
    remove_when="vLLM shows a platform each layer's options, and lets it refuse the model.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM asks a backend about some options only."),
    probe=_probe,
    relies_on=(
        *members(ATTENTION, "attn_backend", "head_size", "head_size_v", "kv_cache_dtype"),
        *members(ATTENTION, "kv_cache_update_bypass", "sliding_window", "use_mm_prefix"),
        f"{_LAYERS}.mla:MLAModules",
    ),
)
