"""Prepares a step's token ids and positions, and updates the requests' state after it."""

import numpy as np
import torch

from ascend_overlay.runner.host_ops.ragged import flatten, spans


def prepare_prefill_inputs_cpu(
    input_ids: torch.Tensor,
    next_prefill_tokens: torch.Tensor,
    idx_mapping: torch.Tensor,
    query_start_loc: torch.Tensor,
    all_token_ids: torch.Tensor,
    prefill_len: torch.Tensor,
    num_computed_tokens: torch.Tensor,
) -> None:
    """For requests still in prefill, write this chunk's tokens and the ones that follow it."""
    states = idx_mapping.numpy()
    starts, lengths = spans(query_start_loc, len(states))
    computed = num_computed_tokens.numpy()
    ends = prefill_len.numpy()
    prefilling = computed[states] < ends[states]
    states, starts, lengths = states[prefilling], starts[prefilling], lengths[prefilling]
    computed, ends = computed[states], ends[states]
    history = all_token_ids.numpy()

    requests, offsets = flatten(lengths)
    chunks = history[states[requests], computed[requests] + offsets]
    input_ids.numpy()[starts[requests] + offsets] = chunks

    ahead = computed + lengths + np.arange(len(next_prefill_tokens))[:, None]
    following = history[states, np.minimum(ahead, ends - 1)]
    next_prefill_tokens.numpy()[:, states] = np.where(ahead < ends, following, 0)


def prepare_pos_seq_lens_cpu(
    idx_mapping: torch.Tensor,
    query_start_loc: torch.Tensor,
    num_computed_tokens: torch.Tensor,
    pos: torch.Tensor,
    seq_lens: torch.Tensor,
) -> None:
    """Write each token's position and each request's length after this step (0 for padding)."""
    states = idx_mapping.numpy()
    starts, lengths = spans(query_start_loc, len(states))
    computed = num_computed_tokens.numpy()[states]
    requests, offsets = flatten(lengths)
    pos.numpy()[starts[requests] + offsets] = computed[requests] + offsets
    totals = seq_lens.numpy()
    totals[: len(states)] = computed + lengths
    totals[len(states) :] = 0


def prepare_mrope_positions_cpu(
    positions: torch.Tensor,
    prefill_positions: torch.Tensor,
    prefill_delta: torch.Tensor,
    idx_mapping: torch.Tensor,
    query_start_loc: torch.Tensor,
    prefill_lens: torch.Tensor,
    num_computed_tokens: torch.Tensor,
) -> None:
    """Write M-RoPE positions: stored ones inside the prefill, index plus delta after it."""
    starts, lengths = spans(query_start_loc, len(idx_mapping))
    requests, offsets = flatten(lengths)
    states = idx_mapping.numpy()[requests]
    indices = num_computed_tokens.numpy()[states] + offsets
    num_axes = len(positions)
    # A request owns one row of `prefill_positions` for each axis.
    rows = states * num_axes + np.arange(num_axes)[:, None]
    in_prefill = indices < prefill_lens.numpy()[states]
    stored = prefill_positions.numpy()[rows, np.where(in_prefill, indices, 0)]
    shifted = indices + prefill_delta.numpy()[states]
    positions.numpy()[:, starts[requests] + offsets] = np.where(in_prefill, stored, shifted)


def combine_sampled_and_draft_tokens_cpu(
    input_ids: torch.Tensor,
    idx_mapping: torch.Tensor,
    last_sampled_tokens: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    prefill_len: torch.Tensor,
    draft_tokens: torch.Tensor,
    cu_num_logits: torch.Tensor,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> torch.Tensor:
    """Write the inputs of decoding requests, and return the tokens whose logits are wanted.

    Those tokens end each query: the last sampled one, then the drafts.
    """
    states = idx_mapping.numpy()
    starts, lengths = spans(query_start_loc, len(states))
    logit_starts, logit_counts = spans(cu_num_logits, len(states))
    first_wanted = starts + lengths - logit_counts
    requests, offsets = flatten(logit_counts)
    wanted = first_wanted[requests] + offsets
    logits_indices = np.zeros(num_logits, dtype=np.int64)
    logits_indices[logit_starts[requests] + offsets] = wanted

    inputs = input_ids.numpy()
    past_prefill = seq_lens.numpy()[: len(states)] - prefill_len.numpy()[states]
    decoding = past_prefill > 0
    if num_new_sampled_tokens:
        # When drafts follow the prefill directly, the token before them is the prompt's own.
        fed_back = decoding & (past_prefill >= logit_counts)
        inputs[first_wanted[fed_back]] = last_sampled_tokens.numpy().reshape(-1)[states[fed_back]]
    columns = offsets - num_new_sampled_tokens
    drafted = decoding[requests] & (columns >= 0)
    if drafted.any():
        inputs[wanted[drafted]] = draft_tokens.numpy()[states[requests[drafted]], columns[drafted]]
    return torch.from_numpy(logits_indices)


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int,
    query_start_loc: torch.Tensor,
    idx_mapping: torch.Tensor,
    num_computed_tokens: torch.Tensor,
    all_token_ids: torch.Tensor,
) -> torch.Tensor:
    """Return, for each token of the batch, the one after it in its request."""
    starts, lengths = spans(query_start_loc, len(idx_mapping))
    requests, offsets = flatten(lengths)
    states = idx_mapping.numpy()[requests]
    history = all_token_ids.numpy()
    # A prompt's last token has no successor yet: its column may be missing, or hold a former
    # request's placeholder. The caller discards that entry, but indexes logits with it.
    columns = np.minimum(num_computed_tokens.numpy()[states] + offsets + 1, history.shape[1] - 1)
    successors = np.zeros(num_tokens, dtype=np.int64)
    successors[starts[requests] + offsets] = history[states, columns].clip(min=0)
    return torch.from_numpy(successors)


def post_update_cpu(
    idx_mapping: torch.Tensor,
    num_computed_tokens: torch.Tensor,
    last_sampled_tokens: torch.Tensor,
    output_bin_counts: torch.Tensor | None,
    sampled_tokens: torch.Tensor,
    num_sampled: torch.Tensor,
    num_rejected: torch.Tensor,
    query_start_loc: torch.Tensor | None,
    all_token_ids: torch.Tensor,
    total_len: torch.Tensor,
) -> None:
    """Append the sampled tokens to their requests. One mapped below zero is left alone."""
    live = np.flatnonzero(idx_mapping.numpy() >= 0)
    states = idx_mapping.numpy()[live]
    counts = num_sampled.numpy()[live]
    requests, offsets = flatten(counts)
    tokens = sampled_tokens.numpy()[live[requests], offsets]
    owners = states[requests]

    history = all_token_ids.numpy()
    totals = total_len.numpy()
    columns = totals[owners] + offsets
    # A token past the model's length ends its request, so nothing will read it back.
    fits = columns < history.shape[1]
    history[owners[fits], columns[fits]] = tokens[fits]
    totals[states] += counts

    is_last = offsets == counts[requests] - 1
    last_sampled_tokens.numpy().flat[owners[is_last]] = tokens[is_last]
    if output_bin_counts is not None:
        np.add.at(output_bin_counts.numpy(), (owners, tokens), 1)

    advance = -num_rejected.numpy()[live]
    if query_start_loc is not None:
        _, lengths = spans(query_start_loc, len(idx_mapping))
        advance += lengths[live]
    num_computed_tokens.numpy()[states] += advance
