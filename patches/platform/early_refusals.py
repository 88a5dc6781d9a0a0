from collections.abc import Callable
from typing import Any

from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _check_flags_first(original: Callable[..., Any]) -> Callable[..., Any]:
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        from ascend_overlay.runner.config.flags import checked_config

        return checked_config(self, lambda arguments: original(arguments, *args, **kwargs))

    return create_engine_config


def _check_model_first(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_and_verify_dtype(model_id: str, config: Any, *args: Any, **kwargs: Any) -> Any:
        from ascend_overlay.devices.selection import current_device
        from ascend_overlay.runner.config.validation import check_model

        check_model(model_id, kwargs.get("revision"), config, current_device())
        return original(model_id, config, *args, **kwargs)

    return get_and_verify_dtype


def _probe() -> Evidence:
    import torch
    from transformers import Gemma2Config
    from vllm.config import model

    from ascend_overlay.devices.selection import current_device
    from ascend_overlay.patches.probing import replaced

    class Float16Only:
        supported_dtypes = (torch.float16,)

    config = Gemma2Config(dtype="bfloat16")
    try:
        with (
            replaced(model, "current_platform", Float16Only),
            replaced(current_device(), "dtypes", Float16Only.supported_dtypes),
        ):
            model._get_and_verify_dtype("gemma", config, "auto", is_pooling_model=False)
    except (IndexError, ValueError, OverlayError) as error:
        return Evidence(isinstance(error, IndexError), f"Gemma 2 in float16 raises {error!r}")
    return Evidence(False, "Gemma 2 is accepted in float16")


PATCH = Patch(
    id="early-refusals",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={
        "vllm.engine.arg_utils:EngineArgs.create_engine_config": _check_flags_first,
        "vllm.config.model:_get_and_verify_dtype": _check_model_first,
    },
    versions=">=0.34.0",
    reason=(
        "vLLM asks the platform last, so an unsupported flag or model fails somewhere deep inside "
        "first. On the 310P a model that is barred from float16, such as Gemma, ends in a bare "
        "IndexError."
    ),
    remove_when="vLLM shows the platform its arguments and the model's config before it uses them.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "The platform's hooks get finished configs."),
    probe=_probe,
)
