from typing import Any

from ascend_overlay.patches.vllm_classes import MODEL_RUNNER, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _add_processors(runner: Any) -> None:
    from ascend_overlay.runner.sample.custom_processors import CustomProcessors
    from ascend_overlay.runner.sample.request_failures import BarredTokensCheck

    if runner.sampler is None:
        return
    custom = CustomProcessors(runner.vllm_config, runner.req_states)
    if custom.processors:
        listed = runner.sampler.logits_processors
        listed.insert(len(listed) - isinstance(listed[-1], BarredTokensCheck), custom)
        runner.custom_processors = custom


def _probe() -> Evidence:
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

    from ascend_overlay.patches import layer_probing as probing

    made = []

    class Custom(LogitsProcessor):
        def __init__(self, *args: object) -> None:
            made.append(self)

        def apply(self, logits: Any, ctx: Any) -> Any:
            return logits

    with probing.on_our_platform(probing.qwen3(), model_impl="vllm") as config:
        config.model_config.logits_processors = [Custom]
        probing.loaded_runner(config)
    return Evidence(not made, f"custom logits processors that the runner made, of 1: {len(made)}")


PATCH = Patch(
    id="custom-processors",
    family=Family.RUNNER_310P,
    kind=Kind.INSTANCE,
    targets={f"{MODEL_RUNNER}.load_model[custom-processors]": _add_processors},
    versions=">=0.34.0",
    reason=(
        "Custom logits processors never run, and one from an entry point is ignored without a "
        "word. The patch adds them to the list of vLLM's sampler."
    ),
    remove_when="vLLM's standalone runner loads custom logits processors.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "Only vLLM's GPU runner loads them."),
    probe=_probe,
    relies_on=(
        *members(MODEL_RUNNER, "req_states", "sampler", "vllm_config"),
        "vllm.v1.worker.cpu.sampler:CPUSampler.logits_processors",
    ),
)
