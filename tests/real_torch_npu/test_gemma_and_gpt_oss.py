"""The real torch_npu captures sinks, soft caps, wide heads, shared KV and experts with biases."""

import pytest

from tests.real_torch_npu import test_hybrids

FUSED, GATHERED = "npu_fused_infer_attention_score", "gathered blocks"
full = pytest.mark.full


@pytest.mark.parametrize(
    ("chip", "name", "kernels"),
    [
        ("a2", "gpt-oss", {f"{FUSED}_v2", "npu_grouped_matmul"}),
        pytest.param("310p", "gpt-oss", {GATHERED, "npu_grouped_matmul"}, marks=full),
        pytest.param("a2", "gemma2", {GATHERED}, marks=full),
        pytest.param("a2", "gemma4", {f"{FUSED} (by request)"}, marks=full),
        pytest.param("a2", "gemma4-moe", {"_npu_paged_attention"}, marks=full),
    ],
)
def test_decode_steps_are_replayed_with_no_cpu_fallback(with_card, checkpoint, chip, name, kernels):
    test_hybrids.test_decode_steps_are_replayed_with_no_cpu_fallback(
        with_card, checkpoint, chip, name, kernels
    )
