from collections.abc import Callable
from typing import Any

from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _check_model_first(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_and_verify_dtype(model_id: str, config: Any, *args: Any, **kwargs: Any) -> Any:
        from ascend_overlay.runner.support import check_model

        check_model(model_id, config)
        return original(model_id, config, *args, **kwargs)

    return get_and_verify_dtype


def _probe() -> Evidence:
    import torch
    from transformers import Gemma2Config
    from vllm.config import model

    from ascend_overlay.patches.probing import replaced

    class Float16Only:
        supported_dtypes = (torch.float16,)

    config = Gemma2Config(dtype="bfloat16")
    try:
        with replaced(model, "current_platform", Float16Only):
            model._get_and_verify_dtype("gemma", config, "auto", is_pooling_model=False)
    except (IndexError, ValueError, OverlayError) as error:
        return Evidence(isinstance(error, IndexError), f"Gemma 2 in float16 raises {error!r}")
    return Evidence(False, "Gemma 2 is accepted in float16")


PATCH = Patch(
    id="early-model-check",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={"vllm.config.model:_get_and_verify_dtype": _check_model_first},
    versions=">=0.34.0",
    reason=(
        "On the 310P, a model that vLLM bars from float16, such as Gemma, ends in a bare "
        "IndexError before the platform can say that it is not supported."
    ),
    remove_when="vLLM names the model when none of the platform's dtypes suits it.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "No platform in vLLM's tree has float16 alone."),
    probe=_probe,
    indispensable=False,
)
