from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.vllm_classes import members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _check_afterwards(original: Callable[..., Any]) -> Callable[..., Any]:
    def process_inputs(self: Any, *args: Any, **kwargs: Any) -> Any:
        from ascend_overlay.runner.config.request_limits import admit

        request = original(self, *args, **kwargs)
        try:
            admit(request, self.model_config)
        except Exception:
            # The renderer has recorded the request's images as sent to the engine.
            if images := request.mm_features:
                self.renderer.queue_mm_cache_invalidations([image.mm_hash for image in images])
            raise
        return request

    return process_inputs


def _probe() -> Evidence:
    from unittest.mock import Mock

    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine.input_processor import InputProcessor

    from ascend_overlay.patches.probing import tiny_config

    config, params = tiny_config(), SamplingParams(seed=2**63 - 1, n=2)
    # A real one would load a tokenizer, which this request does not use.
    processor = Mock(vllm_config=config, tokenizer=None, **vars(config))
    processor.generation_config_fields, processor.renderer.get_eos_token_id = {}, lambda: None
    prompt = {"type": "token", "prompt_token_ids": [1]}
    try:
        InputProcessor._validate_params(processor, params, ("generate",))
        InputProcessor.process_inputs(processor, "probe", prompt, params, ("generate",))
    except VLLMValidationError as error:
        return Evidence(False, f"the request is turned away: {error}")
    return Evidence(True, "a seed of 2**63 reaches a worker that keeps seeds in int64")


PATCH = Patch(
    id="request-limits",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={"vllm.v1.engine.input_processor:InputProcessor.process_inputs": _check_afterwards},
    versions=">=0.34.0",
    reason=(
        "One request stops the engine if a value has the wrong type, overflows the sampler's "
        "tables or names a token that the model lacks. The platform's hook sees a request before "
        "its stop tokens and bad words are filled in, and does not get the model's sizes."
    ),
    remove_when="vLLM checks a request against its sampler's limits once the request is complete.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "0.35.0 checks only what the client sent."),
    probe=_probe,
    relies_on=members(
        "vllm.sampling_params:SamplingParams", "all_stop_token_ids", "bad_words_token_ids"
    ),
)
