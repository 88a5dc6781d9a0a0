from collections.abc import Callable
from functools import partial
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_VOCAB_SIZE = 4096


def _on_candidates(original: Callable[..., Any]) -> Callable[..., Any]:
    def apply_top_k_top_p(logits: Any, k: Any, p: Any, **options: Any) -> Any:
        from ascend_overlay.runner.sample.host_top_k import filter_candidates

        return filter_candidates(partial(original, **options), logits, k, p)

    return apply_top_k_top_p


def _probe() -> Evidence:
    from unittest import mock

    import torch
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.cpu import sampler

    logits, k, p = torch.arange(float(_VOCAB_SIZE))[None], torch.tensor([20]), torch.tensor([0.8])
    sort = mock.create_autospec(lambda *args, **kwargs: None, side_effect=torch.sort)
    with (
        mock.patch.object(topk_topp_sampler, "HAS_TRITON", False),
        mock.patch.object(torch.Tensor, "sort", sort),
    ):
        sampler.apply_top_k_top_p(logits, k, p, has_topp_only_rows=False)
    widest = max((call.args[0].shape[-1] for call in sort.call_args_list), default=0)
    return Evidence(widest == _VOCAB_SIZE, f"a top_k of 20 sorts {widest} of {_VOCAB_SIZE} logits")


PATCH = Patch(
    id="host-top-k",
    family=Family.RUNNER_310P,
    kind=Kind.WRAP,
    targets={"vllm.v1.worker.cpu.sampler:apply_top_k_top_p": _on_candidates},
    versions=">=0.34.0",
    reason=(
        "Sampling on the host with top_k takes longer than a small model's step, as vLLM sorts "
        "each request's whole vocabulary. The patch gives it only the largest logits to sort."
    ),
    remove_when="vLLM's sampler without Triton no longer sorts the vocabulary for a small top_k.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "0.35.0 avoids the sort on some CPUs, in C++."),
    probe=_probe,
    indispensable=False,
)
