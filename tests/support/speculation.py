"""Replaces a drafter's proposals by ones that are mostly right, as a random model's never are.

with harness.load(driver(device), model, speculative_config=speculation.NGRAM) as call:
    answers = call(speculation.generate, prompts, 40)
    drafted, accepted = call(speculation.acceptance)
"""

from unittest import mock

import numpy as np

from ascend_overlay.simulator import counters
from tests.support import offline
from tests.support.stepping import serve

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}


def inject(worker, texts, accuracy=0.75, on_device=False):
    """Draft each request's text, given as (prompt, output), with so many of the tokens right.

    The real drafter still runs, so its cache is written. The drafts are a tensor on the device if
    its are, or with `on_device`. An accuracy of None drafts nothing.
    """
    import torch

    runner = worker.model_runner
    drafter, states = runner.drafter, runner.req_states
    restore(worker)
    real, outputs = drafter.propose, {tuple(prompt): output for prompt, output in texts}
    generator = np.random.default_rng(0)  # so that all ranks draft alike

    def propose(step):
        is_tensor = isinstance(real(step), torch.Tensor) or on_device
        drafts = np.full((step.batch.num_reqs, drafter.num_drafts), -1)
        if accuracy is None:
            return drafts
        for row, slot in enumerate(step.batch.idx_mapping_np):
            prompt = states.all_token_ids[slot, : states.prompt_len_np[slot]].tolist()
            text = prompt + list(outputs.get(tuple(prompt), ()))
            ahead = text[step.context_lens[row] + 1 :] + [0] * drafter.num_drafts
            drafts[row] = ahead[: drafter.num_drafts]
        drafts = (drafts + (generator.random(drafts.shape) >= accuracy)) % runner.vocab_size
        return runner.compute_device.upload(drafts, torch.int64) if is_tensor else drafts

    drafter.propose = propose


def restore(worker):
    """Let the real drafter propose again."""
    vars(worker.model_runner.drafter).pop("propose", None)


def generate(prompts, max_tokens, accuracy=0.75, on_device=False, **options):
    """As `offline.generate`, with drafts from a first run that has none. Its cache is dropped."""
    offline.in_workers(inject, [], None)
    plain = offline.generate(prompts, max_tokens, **options)
    offline.newest().reset_prefix_cache()
    offline.in_workers(inject, [(x.prompt, x.tokens) for x in plain], accuracy, on_device)
    return offline.generate(prompts, max_tokens, **options)


def counts_by_step(planned):
    """Serve in the harness. Return all that each step cost, with its requests' `tokens`."""
    runner, steps = offline.in_worker(lambda worker: worker.model_runner), []

    def note():
        for (scheduled, *_), _ in execute.call_args_list:
            if tokens := sorted(scheduled.num_scheduled_tokens.values()):
                steps.append(counters.snapshot() | {"tokens": tokens})
        execute.reset_mock()
        counters.reset()

    with mock.patch.object(runner, "execute_model", wraps=runner.execute_model) as execute:
        counters.reset()
        serve(planned, note)
    return steps


def acceptance(names=("draft_tokens", "accepted_tokens")):
    """The drafted and the accepted tokens so far, or other counts in vLLM's metrics."""
    metrics = {each.name: each for each in offline.newest().get_metrics()}
    return [metrics[f"vllm:spec_decode_num_{name}"].value for name in names]
