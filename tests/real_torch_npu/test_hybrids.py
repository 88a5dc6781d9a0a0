"""The real torch_npu captures recurrent layers, Gemma's norm and the other rotary embeddings."""

import pytest

from tests.real_torch_npu.hosts import NEW_TOKENS, PROMPTS

DECODE, PREFILL = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"


def _case(chip, name, *kernels, full=True):
    return pytest.param(chip, name, kernels, id=f"{chip}-{name}", marks=[pytest.mark.full] * full)


@pytest.mark.parametrize(
    ("chip", "name", "kernels"),
    [
        _case("310p", "qwen3.5", "npu_rms_norm+npu_add_rms_norm", full=False),
        _case("a2", "qwen3-next", DECODE, PREFILL, "npu_mrope", "npu_gemma_rms_norm", full=False),
        _case("310p", "qwen3-next", "npu_apply_rotary_pos_emb"),
        _case("310p", "granite", "npu_rms_norm"),
        _case("a2", "qwen3.5", DECODE, "npu_mrope"),
        _case("a2", "granite", DECODE),
        _case("a2", "gemma3", "npu_rotary_mul", "npu_gemma_rms_norm"),
    ],
)
def test_decode_steps_are_replayed_with_no_cpu_fallback(with_card, checkpoint, chip, name, kernels):
    host = with_card(chip)
    host.take_log()
    options = {"additional_config": {"choice": 0}, "kv_cache_memory_bytes": 2**25}
    with host.engine(checkpoint(name), "Unconfirmed", **options):
        answers = host.generate()
        report = host.ask_worker("report")
    assert [len(answer.tokens) for answer in answers] == [NEW_TOKENS] * len(PROMPTS)
    assert report["replays"]
    assert {kernel for _, kernel in report["chosen"]} >= set(kernels)
    assert host.take_fallbacks() == []
