from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _check_first(original: Callable[..., Any]) -> Callable[..., Any]:
    def _validate_params(self: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(params, "extra_args", None):
            from ascend_overlay.connectors.config import check_request

            check_request(self.vllm_config.kv_transfer_config, params)
        return original(self, params, *args, **kwargs)

    return _validate_params


def _probe() -> Evidence:
    from unittest.mock import Mock

    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine.input_processor import InputProcessor

    from ascend_overlay.patches.probing import tiny_config

    config, params = tiny_config(), SamplingParams(extra_args={"kv_transfer_params": "text"})
    # A real one would load a tokenizer, which this check does not use.
    processor = Mock(vllm_config=config, tokenizer=None, **vars(config))
    try:
        InputProcessor._validate_params(processor, params, ("generate",))
    except VLLMValidationError as error:
        return Evidence(False, f"the request is turned away: {error}")
    return Evidence(True, "a string passes as kv_transfer_params")


PATCH = Patch(
    id="transfer-params-check",
    family=Family.CONNECTORS,
    kind=Kind.WRAP,
    targets={"vllm.v1.engine.input_processor:InputProcessor._validate_params": _check_first},
    versions=">=0.34.0",
    reason=(
        "A client's kv_transfer_params reach the engine unchecked. A mistake in them gets no "
        "status 400, and a string in their place kills the server."
    ),
    remove_when="vLLM lets a connector check a request's parameters in the front end.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "The platform's hook does not get the config."),
    probe=_probe,
    relies_on=("vllm.v1.engine.input_processor:InputProcessor.vllm_config",),
)
