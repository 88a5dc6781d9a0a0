from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _merge_by_index(original: Callable[..., Any]) -> Callable[..., Any]:
    def _merge_multimodal_embeddings(
        inputs_embeds: Any, multimodal_embeddings: Any, is_multimodal: Any
    ) -> Any:
        from ascend_overlay.runner.layers.multimodal import merge_embeddings

        merge = (
            original if inputs_embeds.is_cpu or not len(multimodal_embeddings) else merge_embeddings
        )
        return merge(inputs_embeds, multimodal_embeddings, is_multimodal)

    return _merge_multimodal_embeddings


def _probe() -> Evidence:
    import torch
    from torch.overrides import TorchFunctionMode
    from vllm.model_executor.models.utils import _merge_multimodal_embeddings

    mask, masked_calls = torch.tensor([False, True]), []

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func.__name__ == "__setitem__" and args[1] is mask:
                masked_calls.append(func.__name__)
                return None
            return func(*args, **kwargs or {})

    embeds = torch.zeros(2, 4, device="meta")  # for a card: the host keeps vLLM's way
    with Watch():
        _merge_multimodal_embeddings(embeds, [embeds.new_ones(1, 4)], mask)
    return Evidence(bool(masked_calls), f"writes through a boolean mask: {len(masked_calls)}")


PATCH = Patch(
    id="multimodal-merge",
    family=Family.RUNNER_310P,
    kind=Kind.WRAP,
    targets={"vllm.model_executor.models.utils:_merge_multimodal_embeddings": _merge_by_index},
    versions=">=0.34.0",
    reason=(
        "The first image stops the engine on a 310P with error 507018, as users of that card "
        "report. vLLM writes its embeddings through a boolean mask, which the chip cannot run."
    ),
    remove_when="vLLM writes multimodal embeddings by their indices.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "The masked write is sound on other devices."),
    probe=_probe,
)
