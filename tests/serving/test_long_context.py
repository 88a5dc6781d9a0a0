"""A long prefill on the 310P, with and without the fixed-mask operators."""

import pytest

from tests.support import harness, offline
from tests.support.agreement import assert_agrees
from tests.support.models import random_prompts

MIB = 2**20
FIXED = {"_npu_flash_attention_v3", "_npu_paged_attention_splitfuse_v2"}
OLDER = {"_npu_flash_attention", "_npu_paged_attention_splitfuse"}


@pytest.mark.parametrize(
    ("missing", "kernels", "chunk"),
    [
        pytest.param(set(), FIXED, 2048, id="fixed-masks"),
        pytest.param(FIXED, OLDER, 2048, id="older-nnal"),
        pytest.param(FIXED, {"_npu_paged_attention_splitfuse"}, 32768, marks=pytest.mark.full),
    ],
)
def test_no_mask_exceeds_64_mib(driver, checkpoint, missing, kernels, chunk):
    settings = {"ASCEND_OVERLAY_SIM_MISSING_OPS": ",".join(sorted(missing))} if missing else {}
    options = {
        "max_model_len": 131072,
        "max_num_batched_tokens": chunk,
        "kv_cache_memory_bytes": 80 * MIB,
    }
    model = checkpoint("long")
    with harness.load(driver("sim-310p", **settings), model, **options) as call:
        start_up = call(offline.in_worker, offline.take_counters)
        answers = call(offline.generate, random_prompts([32768], seed=0), 4)
        serving = call(offline.in_worker, offline.take_counters)

    assert_agrees(model, answers, exact=False)
    assert serving["kernels"].keys() & (FIXED | OLDER) == kernels
    # Start-up has profiled attention at the whole 131,072.
    for counts in start_up, serving:
        assert 0 < counts["largest_mask"] <= 64 * MIB
        assert counts["largest_allocation"] <= 64 * MIB
