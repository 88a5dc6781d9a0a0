"""What every text decoder must get through, against transformers."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from tests.serving.replays import assert_replays_like_eager_steps
from tests.support import offline
from tests.support.agreement import MEAN_LOGPROB_ERROR, assert_agrees
from tests.support.models import random_prompts, reference_logprobs

DEVICES = ("cpu", "sim-310p", "sim-a2")
CHUNK = 160


def case(*parts, full=False, serving=False):
    marks = [pytest.mark.full] * full + [pytest.mark.serving] * serving
    return pytest.param(parts, id="-".join(parts), marks=marks)


@contextmanager
def running(driver, device, name, model, start=offline.engine, **options):
    """`start` is `offline.engine` or `harness.load`."""
    options = {"max_model_len": 512, "max_num_batched_tokens": CHUNK} | options
    with start(driver, model, **options) as call:

        def check(prompts, max_tokens):
            answers = call(offline.generate, prompts, max_tokens)
            assert [len(answer.tokens) for answer in answers] == [max_tokens] * len(prompts)
            assert_agrees(model, answers, exact=device == "cpu")
            return answers

        yield SimpleNamespace(call=call, check=check, device=device, name=name, model=model)


# A cache of 5 such blocks is small enough for `check_in_one_pass`, or of 8 with a sliding window.
ONE_PASS = {
    "block_size": 128,
    "cudagraph_capture_sizes": [4],
    "max_model_len": 300,
    "max_num_seqs": 4,
}


def check_in_one_pass(llm):
    """Check chunks, the prefix cache, preemption and graphs, at less cost than `Scenarios`.

    Returns the simulator's counters for the steps before those of the graphs' check.
    """
    llm.call(offline.in_worker, offline.take_counters)
    (long,) = random_prompts([CHUNK + 100], seed=0)  # a sparse layer selects 128 of these
    cold, warm = (llm.check([long], 8)[0] for _ in range(2))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 256)
    llm.check(random_prompts([125] * 3, seed=1), 8)  # each outgrows its block
    assert llm.call(offline.preemptions)
    counters = llm.call(offline.in_worker, offline.take_counters)
    if llm.device != "cpu":  # two requests are padded, and cross a block and a window
        assert_replays_like_eager_steps(llm, random_prompts([126, 38], seed=8), 5)
    return counters


class Scenarios:
    """Needs a fixture `llm` from `running`, with `block_size`, and a small cache."""

    def test_concurrent_prompts_across_block_and_chunk_boundaries(self, llm):
        lengths = [1, 2, 15, 16, 17, 127, 128, 129, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 1]
        llm.check(random_prompts(lengths, seed=1), 8)

    def test_cold_then_warm_prefix_cache(self, llm):
        prefix, first, second = random_prompts([260, 9, 30], seed=2)
        (cold,) = llm.check([prefix + first], 8)
        warm = llm.check([prefix + first, prefix + second], 8)
        assert cold.cached_tokens == 0
        assert [answer.cached_tokens for answer in warm] == [256, 256]

    def test_forced_preemption(self, llm):
        before = llm.call(offline.preemptions)
        # They fit at first, and then outgrow the cache together. A window may let the long through.
        for length, growth in [(124, 12)] if llm.block_size > 16 else [(118, 40), (30, 110)]:
            llm.check(random_prompts([length] * 8, seed=3), growth)
            if llm.call(offline.preemptions) > before:
                return
        pytest.fail("no request was preempted")

    def test_replayed_steps_are_lean_and_give_the_eager_tokens(self, llm):
        if llm.device != "cpu":  # three requests are padded, and cross a block and a window
            assert_replays_like_eager_steps(llm, random_prompts([126, 38, 3], seed=8), 5)

    def test_prompt_logprobs_across_chunks(self, llm):
        (prompt,) = random_prompts([CHUNK + 40], seed=4)
        (answer,) = llm.call(offline.generate, [prompt], 1, prompt_logprobs=0)
        expected = reference_logprobs(llm.model, prompt, len(prompt) - 1)
        error = expected[range(len(expected)), prompt[1:]] - torch.tensor(answer.prompt_logprobs)
        assert error.abs().mean() < (1e-3 if llm.device == "cpu" else MEAN_LOGPROB_ERROR)
