from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _accept_all(original: Callable[..., None]) -> Callable[..., None]:
    def _validate_spec_decode(self: Any, speculative_config: Any) -> None:
        """Accept every request, as each position is sampled as it would be without drafts."""

    return _validate_spec_decode


def _probe() -> Evidence:
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError

    try:
        if validate := getattr(SamplingParams(min_p=0.1), "_validate_spec_decode", None):
            validate(object())
    except VLLMValidationError:
        return Evidence(True, "min_p is refused with a speculative config")
    return Evidence(False, "min_p is accepted with a speculative config")


PATCH = Patch(
    id="spec-decode-params",
    family=Family.RUNNER_310P,
    kind=Kind.REPLACE,
    targets={"vllm.sampling_params:SamplingParams._validate_spec_decode": _accept_all},
    versions=">=0.34.0,<0.35.0",
    reason=(
        "A server that speculates answers a request with min_p or logit_bias with status 400. "
        "vLLM's rejection sampler lacks them, but the overlay does not use it."
    ),
    remove_when="Support for vLLM 0.34 ends.",
    upstream=Upstream(UpstreamState.FIXED, "vLLM 0.35 has no such check."),
    probe=_probe,
    indispensable=False,
)
