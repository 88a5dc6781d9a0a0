from functools import partial
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_FUNCTIONS = (
    "apply_logit_bias_cpu",
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "gather_block_table_cpu",
    "get_prompt_logprobs_token_ids_cpu",
    "gumbel_sample_cpu",
    "post_update_cpu",
    "prepare_mrope_positions_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
)


def _ours(name: str, original: Any) -> Any:
    from ascend_overlay.runner import host_ops

    return getattr(host_ops, name)


def _probe() -> Evidence:
    import torch
    from vllm import _cpu_ops

    zero, bounds = torch.zeros(1, dtype=torch.int32), torch.tensor([0, 2], dtype=torch.int32)
    positions = torch.zeros(2, dtype=torch.int64)
    try:
        _cpu_ops.prepare_pos_seq_lens_cpu(zero.long(), bounds, zero, positions, zero.clone())
    except AttributeError as error:
        return Evidence(True, f"prepare_pos_seq_lens_cpu raises {error!r}")
    return Evidence(False, f"prepare_pos_seq_lens_cpu gives positions {positions.tolist()}")


PATCH = Patch(
    id="host-ops",
    family=Family.RUNNER_310P,
    kind=Kind.REPLACE,
    targets={f"vllm._cpu_ops:{name}": partial(_ours, name) for name in _FUNCTIONS},
    versions=">=0.34.0",
    reason=(
        "The first step dies with an AttributeError on torch.ops._C: vLLM's Triton-free runner "
        "prepares batches and samples in C++ that only a CPU build of vLLM contains."
    ),
    remove_when="The PyPI wheel holds these functions, or Python versions of them.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM means that runner for its CPU builds."),
    probe=_probe,
)
