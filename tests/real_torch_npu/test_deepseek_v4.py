"""The real torch_npu captures DeepSeek-V4's decode steps, most of which are plain torch."""

import pytest

from tests.real_torch_npu import test_hybrids


@pytest.mark.full
def test_decode_steps_are_replayed_with_no_cpu_fallback(with_card, checkpoint):
    kernels = {"npu_fused_infer_attention_score", "npu_lightning_indexer", "npu_rotary_mul"}
    test_hybrids.test_decode_steps_are_replayed_with_no_cpu_fallback(
        with_card, checkpoint, "a2", "deepseek-v4", kernels
    )
