"""The sampler makes few passes over the logits, and a steady step uploads little."""

import pytest
import torch

from ascend_overlay.simulator import counters
from tests.sampling.rig import HIDDEN_SIZE, Rig, params

VOCABULARY, ROWS = 151_936, 4
FILTERED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
# The options, and the most bytes read and written, in multiples of the logits in float32.
PASSES = {
    "greedy": ({}, 3.1),
    "bias and bars": ({"logit_bias": {5: 1}, "bad_words": [[3], [4, 5]], "min_tokens": 9}, 3.1),
    "allowed tokens": ({"allowed_token_ids": [5]}, 8),
    "filtered": (FILTERED, 4.5),
    "filtered and penalised": (FILTERED | {"repetition_penalty": 1.05}, 15.5),
    "presence penalty": ({"presence_penalty": 1.5}, 15.1),
    "logprobs": ({"logprobs": 5}, 17),
    "temperature": ({"temperature": 0.7}, 16),
    "top-p": ({"temperature": 0.7, "top_p": 0.8}, 52),
}


@pytest.mark.parametrize("kind", PASSES)
def test_passes_over_the_logits(card, kind):
    (options, most), names = PASSES[kind], list(map(str, range(ROWS)))
    rig = Rig(card, ROWS, VOCABULARY)
    for name in names:
        rig.add(name, params(**options), [7])
    plan = rig.ours.prepare(rig.batch(names))
    inputs = [torch.randn(ROWS, n).to(rig.dtype).npu() for n in (VOCABULARY, HIDDEN_SIZE)]
    rig.ours.launch(plan, *inputs, None)
    counters.reset()
    rig.ours.launch(plan, *inputs, None)
    counts = counters.snapshot()
    moved = sum(counts["bytes_read"].values()) + sum(counts["bytes_written"].values())
    assert 2 < moved / (ROWS * VOCABULARY * 4) <= most
    assert counts["bytes_to_device"] <= 128 * ROWS
    assert not counts["waits"]
