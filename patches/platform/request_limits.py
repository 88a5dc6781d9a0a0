from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.vllm_classes import members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_PARAMS = "vllm.sampling_params:SamplingParams"


def _check_afterwards(original: Callable[..., None]) -> Callable[..., None]:
    def update(self: Any, *args: Any, **kwargs: Any) -> None:
        from ascend_overlay.runner.request_limits import check_sampling_params

        original(self, *args, **kwargs)
        check_sampling_params(self)

    return update


def _probe() -> Evidence:
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.worker.cpu.logits_processors import MAX_NUM_STOP_TOKEN_IDS as MOST

    params = SamplingParams(min_tokens=1, stop_token_ids=list(range(MOST)))
    try:
        params.update_from_generation_config({}, MOST)
    except VLLMValidationError as error:
        return Evidence(False, f"the request is turned away: {error}")
    count = len(params.all_stop_token_ids)
    return Evidence(count > MOST, f"{count} stop tokens reach a worker that takes {MOST}")


PATCH = Patch(
    id="request-limits",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={
        f"{_PARAMS}.update_from_generation_config": _check_afterwards,
        f"{_PARAMS}.update_from_tokenizer": _check_afterwards,
    },
    versions=">=0.34.0",
    reason=(
        "One request kills the engine if the model's own stop tokens take it past the sampler's "
        "limit, or on 0.34.0 if its bad words are too long. The platform sees it before either."
    ),
    remove_when="vLLM checks a request against its sampler's limits once the request is complete.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "0.35.0 checks only what the client sent."),
    probe=_probe,
    relies_on=members(
        "vllm.sampling_params:SamplingParams", "all_stop_token_ids", "bad_words_token_ids"
    ),
)
