"""Records what a drafter proposes, and holds that to the uncached reference."""

from collections import defaultdict
from unittest import mock

import torch

from tests.support import offline
from tests.support.drafts import reference_draft_logits

DRAFTS, MAX_LEN = 3, 280
OPTIONS = {
    "max_model_len": MAX_LEN,
    "max_num_batched_tokens": 160,
    "max_num_seqs": 4,
    "cudagraph_capture_sizes": [4 * (1 + DRAFTS)],
    "num_gpu_blocks_override": 64,
}
# Between a draft's logit and the best, on average. Another token's is about 2.
MEAN_LOGIT_GAP = 0.03


def assert_drafts_agree(llm, answers, proposals, most_gap=None, max_len=MAX_LEN):
    """`llm` has a device, a method and a folder. On `cpu` they are equal, unless given a gap."""
    for answer in answers:
        made = proposals[tuple(answer.prompt)]
        text = answer.prompt + answer.tokens
        # Beyond the text, a step was in flight. Beyond the model's length, nothing is verified.
        made = [x for x in made if x[0] <= min(len(text), max_len - DRAFTS)]
        logits = reference_draft_logits(llm.method, llm.folder, text, made)
        drafts = torch.tensor([drafts for _, drafts in made])
        gaps = logits.amax(-1) - logits.gather(-1, drafts[..., None])[..., 0]
        if llm.device == "cpu" and most_gap is None:
            assert drafts.tolist() == logits.argmax(-1).tolist(), gaps
        assert gaps.mean() < (most_gap or MEAN_LOGIT_GAP), gaps


def recorded(generate, prompts, max_tokens):
    """The answers, and by prompt each (length of the text, the real drafter's drafts after it)."""
    offline.in_workers(record)
    try:
        answers = generate(prompts, max_tokens)
    finally:
        first, *others = offline.in_workers(take_records)
    assert all(other == first for other in others)
    return answers, {tuple(prompt): made for prompt, made in first}


def record(worker):
    drafter, states = worker.model_runner.drafter, worker.model_runner.req_states
    real, worker.records = type(drafter).propose, defaultdict(list)

    def propose(self, step):
        drafts = real(self, step)
        rows = zip(step.batch.idx_mapping_np, step.context_lens, drafts.tolist(), strict=True)
        for (slot, context_len, row), is_sampled in zip(rows, step.is_sampled, strict=True):
            prompt = tuple(states.all_token_ids[slot, : states.prompt_len_np[slot]].tolist())
            if step.batch.seq_lens[step.batch.idx_mapping_np == slot] == len(prompt):
                worker.records[prompt] = []  # of an earlier run, whose rounding may differ
            if is_sampled:
                worker.records[prompt].append((int(context_len) + 1, row))
        return drafts

    worker.recording = mock.patch.object(type(drafter), "propose", propose)
    worker.recording.start()


def take_records(worker):
    worker.recording.stop()
    return list(worker.records.items())
