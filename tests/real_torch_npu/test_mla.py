"""DeepSeek's decode steps are captured and replayed on the real torch_npu."""

import pytest

from tests.real_torch_npu.hosts import NEW_TOKENS, PROMPTS
from tests.support.deepseek import save_with_real_ranks
from tests.support.exports import build_from_the_format

FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("name", "kind", "kernel"),
    [
        ("deepseek-v3", "floats", "npu_mla_prolog_v3"),
        pytest.param("deepseek-v3.2", "int8 weights", "npu_mla_prolog_v3 (int8)", marks=FULL),
        pytest.param("deepseek-v3", "int8 cache", "npu_fused_infer_attention_score_v2", marks=FULL),
        pytest.param("deepseek-v3.2", "int8 cache", "selected rows", marks=FULL),
    ],
)
def test_replays_with_no_error_and_no_cpu_fallback(with_card, tmp_path, name, kind, kernel):
    if kind == "int8 cache":
        model = build_from_the_format(name, tmp_path)
    else:
        model = save_with_real_ranks(name, tmp_path, int8=kind != "floats")
    host = with_card("a2")
    host.take_log()
    options = {"additional_config": {"choice": 0}, "kv_cache_memory_bytes": 2**23}
    with host.engine(model, "Unconfirmed", **options):
        answers = host.generate()
        report = host.ask_worker("report")
    assert [len(answer.tokens) for answer in answers] == [NEW_TOKENS] * len(PROMPTS)
    assert kernel in {chosen for _, chosen in report["chosen"]}
    assert report["replays"]
    assert host.take_fallbacks() == []
