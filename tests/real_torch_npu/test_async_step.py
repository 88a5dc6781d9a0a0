"""The real torch_npu takes an asynchronous step's copies and events, and waits in none of them."""

import os

import pytest
import torch

from benchmarks.side_by_side import overlay_shims
from tests.real_torch_npu.cann import take_counts
from tests.real_torch_npu.hosts import LIMITS, PROMPTS
from tests.support import offline
from tests.support.stepping import Planned, counts_by_step

KINDS = [{}, {"temperature": 0.8, "top_p": 0.9}, {"repetition_penalty": 1.2}]


def _count(model):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    torch.compiler.set_stance("force_eager")  # compiling vLLM's sampler takes seconds
    with overlay_shims.starting(warnings := []):
        offline.start(model, **LIMITS, max_num_seqs=4, cudagraph_capture_sizes=[4])
    planned = [
        Planned(prompt, options | {"max_tokens": 8}, arrives=2 * row)
        for row, (prompt, options) in enumerate(zip(PROMPTS, KINDS, strict=True))
    ]
    return *counts_by_step(planned, lambda: take_counts()._asdict(), take_counts), warnings


@pytest.mark.parametrize("chip", ["310p", "a2"])
def test_only_the_output_waits_in_prefills_mixed_steps_and_replays(with_card, checkpoint, chip):
    host = with_card(chip)
    host.take_log()
    launches, outputs, warnings = host.on_card(_count, str(checkpoint("qwen3")))
    assert (warnings, host.take_fallbacks()) == ([], [])
    assert any(min(step["tokens"]) == 1 < max(step["tokens"]) for step in launches)
    for step in launches:
        assert (step["waits"], step["downloads"]) == (0, 1), step["tokens"]
        assert step["downloaded_bytes"] <= 64 * len(step["tokens"])
        assert max(step["tokens"]) > 1 or step["replays"] >= 2  # the model, and the sampler
    assert {(step["waits"], step["ahead"]) for step in outputs[:-1]} == {(1, 1)}
