"""Implements the A2's gated delta rule, for a decode step."""

import torch

from ascend_overlay.simulator import memory
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.refusals import require

_MAX_SIZE = 256


@kernel("a2", misreads="query")
def npu_recurrent_gated_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    state: torch.Tensor,
    *,
    beta: torch.Tensor,
    scale: float,
    actual_seq_lengths: torch.Tensor,
    ssm_state_indices: torch.Tensor,
    g: torch.Tensor,
) -> torch.Tensor:
    """Advance each request's `state` in place by one token, and return the outputs."""
    half = torch.bfloat16
    queries = arguments.read("query", query, ["tokens", "key heads", "key size"], half).float()
    keys = arguments.read("key", key, query.shape, half).float()
    values = arguments.read("value", value, [len(query), "heads", "size"], half).float()
    tokens, heads, size = value.shape
    require(max(heads, size, *query.shape[1:]) <= _MAX_SIZE, f"no size may pass {_MAX_SIZE}")
    states = arguments.output("state", state, ["blocks", heads, size, query.shape[2]], half)
    betas = arguments.read("beta", beta, [tokens, heads], half).float()
    decays = arguments.read("g", g, [tokens, heads], torch.float32).exp()
    lengths = arguments.read("actual_seq_lengths", actual_seq_lengths, [tokens], torch.int32)
    require((lengths == 1).all(), "only one token a request is simulated")
    blocks = arguments.read("ssm_state_indices", ssm_state_indices, [tokens], torch.int32)
    require(blocks.min() >= 0 and blocks.max() < len(states), "a state index is out of range")

    key_head = torch.arange(heads) // (heads // query.shape[1])
    queries, keys = queries[:, key_head, :, None], keys[:, key_head, :, None]
    current = states[blocks].float() * decays[..., None, None]
    current += (betas[..., None, None] * (values[..., None] - current @ keys)) @ keys.mT
    states[blocks] = current.to(half)
    return memory.adopt((scale * current @ queries)[..., 0].to(half).contiguous())
