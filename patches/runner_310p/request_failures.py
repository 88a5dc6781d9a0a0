from typing import Any

from ascend_overlay.patches.vllm_classes import MODEL_RUNNER, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _check_barred_tokens(runner: Any) -> None:
    from ascend_overlay.runner.sample.request_failures import BarredTokensCheck

    if runner.sampler is not None:
        runner.sampler.logits_processors.append(BarredTokensCheck())


def _score_by_request(runner: Any) -> None:
    from ascend_overlay.runner.sample.request_failures import LateInteractionByRequest

    if runner.pooling_runner is not None:
        runner.pooling_runner.late_interaction_runner = LateInteractionByRequest()


def _misses_barred_tokens() -> bool:
    from unittest import mock

    import numpy as np
    import torch
    from vllm import SamplingParams

    from ascend_overlay.patches import layer_probing as probing
    from ascend_overlay.runner.sample.request_failures import BarredTokensCheck

    with probing.on_our_platform(probing.qwen3(), model_impl="vllm") as config:
        sampler = probing.loaded_runner(config).sampler
        sampler.add_request(0, SamplingParams(allowed_token_ids=[1]))
        logits = torch.full((1, config.model_config.get_vocab_size()), -torch.inf)
        zero = torch.zeros(1, dtype=torch.int64)
        # Stock vLLM may lack these operators, which would only bar and scale in place.
        with mock.patch.object(torch.ops, "_C"):
            logits = sampler.apply_sampling_params(
                logits, zero, zero, zero.numpy(), zero, zero, zero, np.ones(1, np.int32)
            )
    is_checked = isinstance(sampler.logits_processors[-1], BarredTokensCheck)
    return not (is_checked or logits.isfinite().any())


def _raises_without_query() -> bool:
    import torch
    from vllm.pooling_params import LateInteractionParams, PoolingParams

    from ascend_overlay.patches import layer_probing as probing

    with probing.on_our_platform(probing.qwen3(), runner="pooling") as config:
        scorer = probing.loaded_runner(config).pooling_runner.late_interaction_runner
    params = PoolingParams(late_interaction_params=LateInteractionParams("score_doc", "unknown"))
    try:
        scorer.postprocess_pooler_output([torch.ones(1, 4)], [params], ["probe"], [True])
    except ValueError:
        return True
    return False


def _probe() -> Evidence:
    faults = {
        "a row with every token barred goes on to be sampled": _misses_barred_tokens(),
        "a document without its query raises for the whole batch": _raises_without_query(),
    }
    found = [text for text, is_found in faults.items() if is_found]
    return Evidence(bool(found), "; ".join(found) or "both kinds of request fail alone")


PATCH = Patch(
    id="request-failures",
    family=Family.RUNNER_310P,
    kind=Kind.INSTANCE,
    targets={
        f"{MODEL_RUNNER}.load_model[barred-tokens]": _check_barred_tokens,
        f"{MODEL_RUNNER}.load_model[late-interaction]": _score_by_request,
    },
    versions=">=0.34.0",
    reason=(
        "A request whose parameters bar every token gets token 0, and a late-interaction document "
        "without its query stops the engine. The patch appends a logits processor to the sampler "
        "and replaces the late-interaction runner, so that each such request fails alone."
    ),
    remove_when="vLLM fails both kinds of request, and no other with them.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM's runner cannot fail a single request."),
    probe=_probe,
    relies_on=(
        *members(MODEL_RUNNER, "pooling_runner", "sampler"),
        *members(
            "vllm.v1.worker.cpu.sampler:CPUSampler", "apply_sampling_params", "logits_processors"
        ),
        "vllm.v1.worker.cpu.pooling_runner:PoolingRunner.late_interaction_runner",
    ),
)
