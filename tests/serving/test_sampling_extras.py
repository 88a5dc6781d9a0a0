"""The sampling options that need an engine flag, or that the HTTP API does not carry."""

import numpy as np
import pytest
import torch

from tests.support import offline
from tests.support.models import SMOLLM2, reference_logprobs

pytestmark = pytest.mark.serving

PROMPT = "The capital of France is"
SMALL = {"max_model_len": 128, "max_num_batched_tokens": 128, "skip_tokenizer_init": False}


@pytest.fixture(scope="module")
def generate(driver):
    flags = {
        "enable_trace_replay": True,
        "logprobs_mode": "processed_logprobs",
        "reasoning_config": {
            "reasoning_start_str": "<repo_name>",
            "reasoning_end_str": "<gh_stars>",
        },
    }
    with offline.engine(driver("cpu"), SMOLLM2, **SMALL, **flags) as call:
        yield lambda prompt=PROMPT, **options: call(offline.generate_whole, prompt, **options)


def test_processed_logprobs_follow_temperature_and_top_k(generate):
    output = generate(temperature=2.0, top_k=3, logprobs=3, max_tokens=1)
    best = reference_logprobs(SMOLLM2, [*output.prompt_token_ids, 0], 1)[0].topk(3)
    found = [output.outputs[0].logprobs[0][token].logprob for token in best.indices.tolist()]
    assert found == pytest.approx((best.values / 2).log_softmax(0).tolist(), abs=1e-3)


def test_logprobs_of_named_tokens(generate):
    output = generate(temperature=0, max_tokens=1, logprob_token_ids=[100, 200])
    expected = reference_logprobs(SMOLLM2, [*output.prompt_token_ids, 0], 1)[0, [100, 200]]
    found = [output.outputs[0].logprobs[0][token].logprob for token in (100, 200)]
    assert found == pytest.approx(expected.tolist(), abs=1e-3)


def test_prompt_logprobs_of_named_tokens(generate):
    output = generate(max_tokens=1, prompt_logprob_token_ids=np.full((4, 1), 100))
    expected = reference_logprobs(SMOLLM2, output.prompt_token_ids, 4)[:, [100]]
    found = torch.as_tensor(np.array(output.prompt_token_id_logprobs))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_trace_replay(generate):
    output = generate(trace_decode_token_ids=[300, 400, 500], max_tokens=3)
    assert list(output.outputs[0].token_ids) == [300, 400, 500]


def test_thinking_budget(generate):
    options = {"temperature": 0, "max_tokens": 5, "ignore_eos": True, "skip_special_tokens": False}
    output = generate("<repo_name> Once upon", thinking_token_budget=5, **options)
    assert "<gh_stars>" in output.outputs[0].text
    assert "<gh_stars>" not in generate("<repo_name> Once upon", **options).outputs[0].text
