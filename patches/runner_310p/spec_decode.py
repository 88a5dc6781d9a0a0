from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.vllm_classes import SCHEDULER, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_UNSUPPORTED = "_get_standalone_cpu_model_runner_unsupported_features"
_FEATURES = ("speculative decoding", "prompt embeddings", "custom logits processors")


def _allow_ours(original: Callable[[Any], list[str]]) -> Callable[[Any], list[str]]:
    def unsupported_features(self: Any) -> list[str]:
        return [feature for feature in original(self) if feature not in _FEATURES]

    return unsupported_features


def _probe() -> Evidence:
    from unittest.mock import MagicMock

    from vllm.config import VllmConfig

    config = MagicMock()
    config.parallel_config.decode_context_parallel_size = 1
    config.parallel_config.prefill_context_parallel_size = 1
    refused = [each for each in getattr(VllmConfig, _UNSUPPORTED)(config) if each in _FEATURES]
    return Evidence(bool(refused), f"the standalone runner refuses {', '.join(refused) or 'none'}")


PATCH = Patch(
    id="spec-decode",
    family=Family.RUNNER_310P,
    kind=Kind.WRAP,
    targets={f"vllm.config.vllm:VllmConfig.{_UNSUPPORTED}": _allow_ours},
    versions=">=0.34.0",
    reason=(
        "vLLM refuses --speculative-config, --enable-prompt-embeds and --logits-processors at "
        "start-up, as its Triton-free runner lacks them. The overlay's runner adds them."
    ),
    remove_when="vLLM's standalone runner has all three, or asks the platform what it supports.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "The list describes vLLM's own runner."),
    probe=_probe,
    relies_on=members(
        SCHEDULER,
        # The runner follows what these make of placeholders among the drafts.
        "update_draft_token_ids",
        "update_draft_token_ids_in_output",
    ),
)
