import logging
from collections.abc import Callable

from ascend_overlay.patches.vllm_classes import MODEL_RUNNER
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_LOADER = "vllm.model_executor.models.utils"


def _is_other_message(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Attempted to load weight %s with dtype")


def _without_cast_warnings(original: Callable[..., None]) -> Callable[..., None]:
    def load_model(*args: object, **kwargs: object) -> None:
        logger = logging.getLogger(_LOADER)
        logger.addFilter(_is_other_message)
        try:
            original(*args, **kwargs)
        finally:
            logger.removeFilter(_is_other_message)

    return load_model


def _probe() -> Evidence:
    from unittest import mock

    import torch
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
    from vllm.model_executor.models.utils import AutoWeightsLoader

    from ascend_overlay.patches import layer_probing as probing

    def load_wider_weight(*_: object) -> None:
        wider = torch.ones(1, 1, dtype=torch.float64)
        AutoWeightsLoader(torch.nn.Linear(1, 1)).load_weights([("weight", wider)])

    logger = logging.getLogger(_LOADER)
    with (
        probing.on_our_platform(probing.qwen3(), model_impl="vllm") as config,
        mock.patch.object(DummyModelLoader, "load_weights", load_wider_weight),
        mock.patch.object(logger, "isEnabledFor", lambda level: level >= logging.WARNING),
        mock.patch.object(logger, "callHandlers") as emit,
    ):
        probing.loaded_runner(config)
    return Evidence(emit.called, f"warnings for one converted tensor: {emit.call_count}")


PATCH = Patch(
    id="cast-warnings",
    family=Family.WEIGHT_REMAPPING,
    kind=Kind.WRAP,
    targets={f"{MODEL_RUNNER}.load_model": _without_cast_warnings},
    versions=">=0.34.0",
    reason=(
        "Serving a bfloat16 checkpoint in float16 logs a warning for each tensor, after the one "
        "that says it is converted. The patch filters them from vLLM's logger while a model loads."
    ),
    remove_when="vLLM warns once about a checkpoint's dtype.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "Most devices serve a checkpoint's own dtype."),
    probe=_probe,
    relies_on=(f"{_LOADER}:AutoWeightsLoader._load_param",),  # which holds the warning's text
    indispensable=False,
)
