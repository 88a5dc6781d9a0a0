"""Our worker on the real torch_npu, whose host code checks devices, formats and contiguity."""

import itertools

import pytest
import torch

from ascend_overlay.errors import OverlayError
from tests.real_torch_npu.hosts import NEW_TOKENS, PROMPTS
from tests.support import offline
from tests.support.exports import build_compressed

# Head sizes 128 and 64. At 64 an A2 has one more candidate.
MODELS = {"310p": "qwen3", "a2": "qwen3-yarn"}


@pytest.mark.parametrize("chip", MODELS)
def test_every_candidate_serves_with_no_error_and_no_cpu_fallback(with_card, checkpoint, chip):
    host, tried = with_card(chip), set()
    host.take_log()
    for choice in itertools.count():
        model = checkpoint(MODELS[chip])
        with host.engine(model, "Unconfirmed", additional_config={"choice": choice}):
            answers = host.generate()
            report = host.ask_worker("report")
        assert [len(answer.tokens) for answer in answers] == [NEW_TOKENS] * len(PROMPTS)
        replayed = not report["chosen"] & {("decode", "torch"), ("write_cache", "torch")}
        assert bool(report["replays"]) == replayed
        steps = report["steps"] + ["decode"] * report["replays"]
        assert set(steps) == {"prefill", "chunked_prefill", "decode"}
        assert host.take_fallbacks() == [], report["chosen"]
        tried |= report["chosen"]
        if tried == report["offered"]:
            break


@pytest.mark.full
@pytest.mark.parametrize(
    ("chip", "name"),
    [
        *(("310p", name) for name in ("ministral", "qwen3-next", "granite", "deepseek-v3")),
        *(("a2", name) for name in ("gemma3", "qwen3-next", "deepseek-v3", "deepseek-v3.2")),
    ],
)
def test_other_families_serve_with_no_error_and_no_cpu_fallback(with_card, checkpoint, chip, name):
    host = with_card(chip)
    host.take_log()
    options = {"additional_config": {"choice": 0}, "kv_cache_memory_bytes": 2**25}
    with host.engine(checkpoint(name), "Unconfirmed", **options):
        answers = host.generate()
    assert [len(answer.tokens) for answer in answers] == [NEW_TOKENS] * len(PROMPTS)
    assert host.take_fallbacks() == []


def test_compressed_weights_reach_their_operator(with_card, tmp_path):
    host = with_card("310p")
    host.take_log()
    with host.engine(build_compressed(tmp_path), "Unconfirmed", additional_config={"choice": 0}):
        answers = host.generate()
    assert [len(answer.tokens) for answer in answers] == [NEW_TOKENS] * len(PROMPTS)
    assert host.take_fallbacks() == []


def _exercise():
    from ascend_overlay.devices.selection import current_device
    from tests.real_torch_npu.exercise import exercise

    exercise(current_device())


@pytest.mark.parametrize("chip", MODELS)
def test_every_trial_runs_with_no_error_and_no_cpu_fallback(with_card, chip):
    host = with_card(chip)
    host.take_log()
    host.on_card(_exercise)
    assert host.take_fallbacks() == []


def _fall_back():
    torch.special.bessel_j0(torch.ones(4, device="npu"))


def test_a_cpu_fallback_would_be_seen(with_card):
    host = with_card("310p")
    host.take_log()
    host.on_card(_fall_back)
    (warning,) = host.take_fallbacks()
    assert "special_bessel_j0" in warning


def test_our_own_worker_refuses_kernels_that_do_nothing(with_card, checkpoint):
    refusal = "No linear kernel works on this Ascend 310P: nz_matmul is off by .* torch is off by"
    with pytest.raises(OverlayError, match=refusal):
        with_card("310p").call(offline.start, str(checkpoint("qwen3")), max_model_len=256)
