"""A custom logits processor runs however it was named, and sees the true tokens."""

import sys

import pytest

from tests.serving.scenarios import DEVICES, case
from tests.support import harness, metrics, offline, speculation
from tests.support.agreement import assert_agrees
from tests.support.models import random_prompts
from tests.support.stepping import Planned, serve

NAME = "tests.support.custom_processors:Checksum"
OPTIONS = {"max_model_len": 256, "max_num_batched_tokens": 32, "cudagraph_capture_sizes": [4]}
PROMPTS = random_prompts([40, 3, 9], seed=0)
WAYS = "flag", "class", "entry-point", "drafts"
_IN_CI = {("sim-310p", "entry-point"), ("cpu", "drafts")}


@pytest.mark.parametrize(
    "way", [case(x, y, full=(x, y) not in _IN_CI) for x in DEVICES for y in WAYS]
)
def test_a_processor_sees_the_true_tokens(driver, checkpoint, tmp_path, way):
    device, how = way
    with driver(device).borrow() as call:
        before = call(metrics.read, metrics.ON_HOST, "cause")
        answers, expected, refusal = call(_serve, str(checkpoint("qwen3")), how, tmp_path)
        on_host = call(metrics.read, metrics.ON_HOST, "cause") - before
    assert on_host == ({"server": 3} if device == "cpu" else {"request": 2})
    assert [answer.tokens for answer in answers[:2]] == expected
    assert_agrees(checkpoint("qwen3"), answers[2:], exact=device == "cpu")
    assert refusal == "step must be a whole number"


def _serve(model, how, folder):
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.worker.gpu.sample.logits_processor import loader

    from tests.support.custom_processors import Checksum, next_token

    options = OPTIONS | {"async_scheduling": True}
    if how == "entry-point":
        (package := folder / "checksum-1.dist-info").mkdir()
        (package / "METADATA").write_text("Name: checksum\nVersion: 1\n")
        (package / "entry_points.txt").write_text(f"[vllm.logits_processors]\nchecksum = {NAME}\n")
    else:
        options["logits_processors"] = [Checksum if how == "class" else NAME]
    if how == "drafts":
        options["speculative_config"] = speculation.NGRAM | {"method": "ngram_gpu"}
    texts = [list(prompt) for prompt in PROMPTS[:2]]
    for step, text in enumerate(texts):
        text += (next_token(text, step) for _ in range(12))
    expected = [text[-12:] for text in texts]

    plain = {"max_tokens": 12, "logprobs": 0}
    forced = [plain | {"temperature": 1, "extra_args": {"step": step}} for step in (0, 1, "x")]
    planned = [
        Planned(*each) for each in zip(PROMPTS, [*forced[:2], plain], (0, 3, 1), strict=True)
    ]
    sys.path.append(str(folder))
    loader._cached_load_v2_logitsprocs.cache_clear()
    try:
        harness._load(model, options)
        if how == "drafts":
            offline.in_workers(speculation.inject, list(zip(PROMPTS, expected, strict=False)))
        answers = [offline.answer(output) for output in serve(planned)]
        assert how != "drafts" or speculation.acceptance()[1] > 0
        with pytest.raises(VLLMValidationError) as refusal:
            serve([Planned(PROMPTS[1], forced[2])])
        harness._unload()
    finally:
        sys.path.remove(str(folder))
        loader._cached_load_v2_logitsprocs.cache_clear()
    return answers, expected, str(refusal.value)
