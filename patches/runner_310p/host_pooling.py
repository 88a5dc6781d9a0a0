from typing import Any

from ascend_overlay.patches.vllm_classes import MODEL_RUNNER, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _move(runner: Any) -> None:
    from ascend_overlay.runner.layers.pooler import move_poolers_to_host

    if runner.is_pooling_model:
        move_poolers_to_host(runner.model)


def _probe() -> Evidence:
    from unittest import mock

    import torch

    from ascend_overlay.patches import layer_probing as probing

    with probing.on_our_platform(probing.qwen3(), runner="pooling", convert="classify") as config:
        # The meta device stands for a card. It has no values, so a copy from it is a new tensor.
        config.load_config.device = "meta"
        original = torch.Tensor.to

        def to(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if x.is_meta and args and str(args[0]) == "cpu":
                return torch.zeros_like(x, device="cpu")
            return original(x, *args, **kwargs)

        with mock.patch.object(torch.Tensor, "to", to):
            head = probing.loaded_runner(config).model.score.weight
    place = "host" if head.is_cpu else "model's device"
    return Evidence(not head.is_cpu, f"a runner on the host has a classifier's head on the {place}")


PATCH = Patch(
    id="host-pooling",
    family=Family.RUNNER_310P,
    kind=Kind.INSTANCE,
    targets={f"{MODEL_RUNNER}.load_model[poolers]": _move},
    versions=">=0.34.0",
    reason=(
        "A pooling model with a head fails on a card: vLLM's runner pools on the host, in float32, "
        "and the head is loaded with the model. The patch moves poolers and heads to the host."
    ),
    remove_when="vLLM's Triton-free runner pools a model that is on another device.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "That runner expects its model on the host."),
    probe=_probe,
    relies_on=(
        *members(MODEL_RUNNER, "is_pooling_model", "model"),
        "vllm.model_executor.layers.pooler.special:DispatchPooler.poolers_by_task",
    ),
)
