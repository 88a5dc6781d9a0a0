import math

import pytest
import torch

from ascend_overlay.simulator import counters
from tests.simulator import cases
from tests.simulator.cases import DECODE, FLASH, FLASH_V3, SPLITFUSE, SPLITFUSE_V2, assert_near

MASKED = [SPLITFUSE, SPLITFUSE_V2, FLASH, FLASH_V3]


def window(tokens, context, columns):
    positions = torch.arange(context - tokens, context)[:, None]
    too_old = torch.arange(columns) < positions - 3
    return cases.causal(tokens, context, columns).masked_fill(too_old, -math.inf)


@pytest.mark.parametrize("name", [DECODE, *MASKED])
def test_matches_plain_attention_in_one_launch_and_no_device_memory(torch_npu, name):
    call, expected = cases.attention_call(name)
    counters.reset()
    idle = counters.snapshot()
    getattr(torch_npu, name)(**call)
    mask_bytes = call["mask"].nbytes if "mask" in call else 0
    counts = counters.snapshot() | {"bytes_read": {}, "bytes_written": {}, "flops": {}}
    assert counts == idle | {"launches": {name: 1}, "largest_mask": mask_bytes}
    assert_near(call["out"], expected)


@pytest.mark.parametrize("name", MASKED)
def test_bands_of_query_tokens_join_up(torch_npu, name, monkeypatch):
    monkeypatch.setattr("ascend_overlay.simulator.kernels.attend._BAND_ELEMENTS", 120)
    call, expected = cases.attention_call(name)
    getattr(torch_npu, name)(**call)
    assert_near(call["out"], expected)


@pytest.mark.parametrize("name", [SPLITFUSE, FLASH])
@pytest.mark.parametrize("mask_for", [window, lambda rows, _, columns: torch.zeros(rows, columns)])
def test_the_mask_alone_decides_what_is_seen(torch_npu, name, mask_for):
    call, expected = cases.attention_call(name, mask_for=mask_for)
    getattr(torch_npu, name)(**call)
    assert_near(call["out"], expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [(SPLITFUSE_V2, {"lengths": [3], "contexts": [2100]}), (FLASH_V3, {"lengths": [2100]})],
)
def test_a_fixed_mask_serves_longer_contexts(torch_npu, name, options):
    call, expected = cases.attention_call(name, **options)
    getattr(torch_npu, name)(**call)
    assert_near(call["out"], expected)


def test_a_fixed_mask_may_hold_negative_zeros(torch_npu):
    call, expected = cases.paged_call(SPLITFUSE_V2)
    call["mask"] = (torch.ones(2048, 2048).triu(1) * -10000).half().npu()
    torch_npu._npu_paged_attention_splitfuse_v2(**call)
    assert_near(call["out"], expected)


def test_splitfuse_serves_a_slice_of_a_request_under_a_plain_mask(torch_npu):
    call, expected = cases.paged_call(SPLITFUSE, [20], [37])
    piece = {
        "query": call["query"][4:9],
        "out": call["out"][4:9],
        "seq_len": cases.ints([5], "cpu"),
        "context_lens": cases.ints([26]),
        "mask": cases.causal(5, 26).npu(),
    }
    torch_npu._npu_paged_attention_splitfuse(**call | piece)
    assert counters.snapshot()["format_conversions"] == 1
    assert_near(call["out"][4:9], expected[4:9])
    assert call["out"][9:].isnan().all()


def test_decode_takes_a_strided_query_and_ignores_unused_table_entries(torch_npu):
    call, expected = cases.paged_call(DECODE)
    call["query"] = torch.cat([call["query"]] * 2, dim=1)[:, :4]
    call["block_table"][1, 1:] = -1
    with torch.inference_mode(), torch.device("npu"):
        torch_npu._npu_paged_attention(**call)
    assert_near(call["out"], expected)


def test_reading_a_slot_that_was_never_written_shows(torch_npu):
    call, _ = cases.paged_call(DECODE)
    call["context_lens"][1] += 1
    torch_npu._npu_paged_attention(**call)
    assert (call["out"] == 0).flatten(1).all(1).tolist() == [False, True, False]  # NaN gives 0


def test_tokens_are_cached_at_the_documented_address(torch_npu):
    call = cases.write_call()
    torch_npu._npu_reshape_and_cache(**call)
    for name in ("key", "value"):
        expected = torch.zeros(3, 4, 16, 16).half()
        for token, slot in ((0, 47), (2, 18)):
            for channel, number in enumerate(call[name][token].cpu().flatten()):
                expected[slot // 16, channel // 16, slot % 16, channel % 16] = number
        assert torch.equal(call[f"{name}_cache"].cpu(), expected)
