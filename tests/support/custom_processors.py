"""Custom logits processors, written against the interface of vLLM's GPU runner."""

import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

MODULUS = 500


def next_token(text, step):
    return (sum(text) + text[-1] + step) % MODULUS


class Checksum(LogitsProcessor):
    """Forces a token that depends on every one before, for a sampled request that has `step`."""

    def __init__(self, vllm_config, req_states):
        self._states, self._staged, self._steps = req_states, {}, {}

    @classmethod
    def validate_params(cls, sampling_params):
        if not isinstance((sampling_params.extra_args or {}).get("step", 0), int):
            raise ValueError("step must be a whole number")

    def add_request(self, req_idx, sampling_params):
        assert req_idx not in self._staged, "asked twice"
        step = (sampling_params.extra_args or {}).get("step")
        self._staged[req_idx] = step if sampling_params.temperature else None
        return self._staged[req_idx] is not None

    def apply_staged_writes(self):
        self._steps, self._staged = self._steps | self._staged, {}

    def apply(self, logits, ctx):
        assert len(set(ctx.idx_mapping_np)) == len(ctx.seq_lens_upper_bound_np)
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            if (step := self._steps[slot]) is not None:
                drafts = int(ctx.expanded_local_pos[row])
                text = self._states.all_token_ids.gpu[slot, : ctx.pos[row] - drafts].tolist()
                text += ctx.input_ids[row - drafts : row + 1].tolist()
                logits[row] = -torch.inf
                logits[row, next_token(text, step)] = 0
        return logits
