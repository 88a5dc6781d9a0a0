"""Keeps the data-parallel engines of a mixture of experts in step.

Each forward pass has collectives with every other engine. So all make the same passes, know each
other's sizes, and replay the same graph or none. They agree on the hosts, with no wait for a card.
vLLM gives the engines of a dense model no peers, so nothing here communicates for those.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed
from vllm import envs
from vllm.distributed import get_dp_group, get_tp_group
from vllm.forward_context import get_forward_context

from ascend_overlay.errors import OverlayError
from ascend_overlay.settings import EXCHANGE, read_settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.distributed import GroupCoordinator

_EAGER = -1
# The flags that decide which trials, graphs and passes an engine runs, by their config.
_SHARED_FLAGS = {
    "cache_config": ("block_size", "enable_prefix_caching", "num_gpu_blocks_override"),
    "compilation_config": ("cudagraph_capture_sizes", "max_cudagraph_capture_size"),
    "model_config": (
        *("dtype", "enable_prompt_embeds", "enforce_eager", "max_model_len", "quantization"),
        # With these the host samples, and the card's sampler has no trial.
        *("enable_trace_replay", "logprobs_mode", "return_sampling_mask", "use_fp64_gumbel"),
    ),
    "scheduler_config": ("max_num_batched_tokens", "max_num_seqs"),
}
_READ_BY_THE_ENGINE = ("--enable-prefix-caching", "--num-gpu-blocks-override")
# Those of --speculative-config. The draft's path is not one, as it may differ between hosts.
_SHARED_DRAFT_KEYS = (
    "enforce_eager",
    "max_model_len",
    "method",
    "num_speculative_tokens_per_batch_size",
    "parallel_drafting",
)


class Agreement(NamedTuple):
    """Holds what all engines know of one forward pass."""

    num_tokens_across_dp: Tensor  # for vLLM's `set_forward_context`, if the pass is eager
    most_reqs: int | None  # for which the graph must have room. None if the pass must be eager.


def agree(num_tokens: int, num_reqs: int | None) -> Agreement:
    """Tell the other engines the size of this one's next pass, and wait for theirs.

    `num_reqs` is None if this engine could not replay the pass from a graph.
    """
    group = get_dp_group()
    table = np.zeros((2, group.world_size), np.int32)
    table[:, group.rank_in_group] = num_tokens, _EAGER if num_reqs is None else num_reqs
    shared = torch.from_numpy(table)
    if group.world_size > 1:
        distributed.all_reduce(shared, group=group.cpu_group)
    return Agreement(shared[0], None if _EAGER in table[1] else int(table[1].max()))


def agree_on_step(num_reqs: int | None) -> int | None:
    """Do the same for the current forward context, which gets the sizes. Return `most_reqs`."""
    if (metadata := get_forward_context().dp_metadata) is None:
        return num_reqs
    num_tokens = int(metadata.num_tokens_across_dp_cpu[get_dp_group().rank_in_group])
    metadata.num_tokens_across_dp_cpu, most_reqs = agree(num_tokens, num_reqs)
    return most_reqs


def evenly(num_tokens: int) -> Tensor:
    """Return `num_tokens_across_dp` for a pass that has one size on all engines, as a graph has."""
    return torch.full((get_dp_group().world_size,), num_tokens, dtype=torch.int32, device="cpu")


def least_of_engines(number: int) -> int:
    """Return the least of the numbers that the engines give."""
    group, least = get_dp_group(), torch.tensor(number, device="cpu")
    if group.world_size > 1:
        distributed.all_reduce(least, distributed.ReduceOp.MIN, group.cpu_group)
    return int(least)


def check_same_as_peers(config: "VllmConfig") -> None:
    """Refuse engines or hosts whose flags would make them fall out of step."""
    ours = {flag: str(value) for flag, value in _shared_settings(config).items()}
    if differences := _differences(get_dp_group(), ours):
        raise OverlayError(
            f"The data-parallel engines differ in {differences}. Those of a mixture of "
            "experts take each step together, so start them all with the same values."
        )
    if config.parallel_config.nnodes > 1:  # each host then reads a command line of its own
        of_workers = {flag: ours[flag] for flag in ours if flag not in _READ_BY_THE_ENGINE}
        if differences := _differences(get_tp_group(), of_workers):
            raise OverlayError(
                f"The hosts differ in {differences}. Their workers take each step together, so "
                "start them all with the same values."
            )


def _differences(group: "GroupCoordinator", ours: dict[str, str]) -> str:
    """Return the flags that differ within the group, with their values."""
    peers = [ours] * group.world_size
    if group.world_size > 1:
        distributed.all_gather_object(peers, ours, group=group.cpu_group)
    values = {flag: dict.fromkeys(peer[flag] for peer in peers) for flag in ours}
    return ", ".join(f"{flag} ({' and '.join(x)})" for flag, x in values.items() if len(x) > 1)


def _shared_settings(config: "VllmConfig") -> dict[str, object]:
    model, draft = config.model_config, config.speculative_config
    return {
        **{
            f"--{name.replace('_', '-')}": getattr(getattr(config, part), name)
            for part, names in _SHARED_FLAGS.items()
            for name in names
        },
        "--enable-lora": config.lora_config is not None,
        "--masked-token-ids": bool(getattr(model, "masked_token_ids", None)),  # from vLLM 0.35
        "taking multimodal inputs": model.supports_multimodal_inputs,
        "num_speculative_tokens": config.num_speculative_tokens,
        **{f"the draft's {key}": draft and getattr(draft, key) for key in _SHARED_DRAFT_KEYS},
        "VLLM_COMPUTE_NANS_IN_LOGITS": envs.VLLM_COMPUTE_NANS_IN_LOGITS,
        EXCHANGE: ",".join(read_settings().exchanges) or "unset",
    }
