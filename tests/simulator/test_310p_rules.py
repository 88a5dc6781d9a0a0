"""Checks where the 310P departs from IEEE arithmetic, and from its operators' documents."""

import dataclasses

import pytest
import torch

from ascend_overlay.simulator import counters
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.chips import LONG_QUERIES
from tests.simulator import cases
from tests.simulator.cases import DECODE, SPLITFUSE, SPLITFUSE_V2, assert_near

LARGEST = 65504


def halves(*values):
    return torch.tensor([values * 32], dtype=torch.float16).npu()


OVERFLOWS = {
    "add": lambda npu, x: x + x,
    "add_": lambda npu, x: x.add_(x),
    "mm": lambda npu, x: x @ x.T,
    "sum": lambda npu, x: x.sum(),
    "cast": lambda npu, x: (x.float() * 2).half(),
    "copy_": lambda npu, x: x.copy_(x.float() * 2),
    "npu_add_rms_norm": lambda npu, x: npu.npu_add_rms_norm(x, x, x[0])[2],
    "npu_swiglu": lambda npu, x: npu.npu_swiglu(x),
}


@pytest.mark.parametrize("compute", OVERFLOWS.values(), ids=OVERFLOWS)
def test_an_overflow_gives_the_largest_value(torch_npu, compute):
    assert compute(torch_npu, halves(60000)).cpu().unique().tolist() == [LARGEST]


@pytest.mark.parametrize("compute", OVERFLOWS.values(), ids=OVERFLOWS)
def test_on_the_a2_it_gives_inf(torch_npu, a2_chip, compute):
    assert compute(torch_npu, halves(60000)).cpu().unique().tolist() == [torch.inf]


def test_nan_gives_zero_and_moving_values_changes_none(torch_npu):
    assert (halves(0) / halves(0)).cpu().unique().tolist() == [0]
    mask = halves(0).masked_fill(halves(1) > 0, -torch.inf)
    assert torch.cat((mask, mask)).cpu().unique().tolist() == [-torch.inf]
    assert (mask + 1).cpu().unique().tolist() == [-LARGEST]


def test_a_float32_matmul_takes_float16_inputs(torch_npu):
    left, right = torch.tensor([[2049.0, 1e6]]).npu(), torch.tensor([[1.0, 0], [0, 2]]).npu()
    assert (left @ right).tolist() == [[2048, 2 * LARGEST]]


@pytest.mark.parametrize("place", ["cpu", "npu"])
def test_a_write_through_a_boolean_mask_is_refused(torch_npu, place):
    rows, mask = torch.zeros(3, 2).npu(), torch.tensor([True, False, True], device=place)
    with pytest.raises(RuntimeError, match=r"507018.*index_copy_"):
        rows[mask] = torch.ones(2, 2).npu()
    assert rows[mask].shape == (2, 2)


def test_no_graph_holds_a_format_cast(torch_npu):
    weight = torch.ones(16, 16).half().npu()
    with pytest.raises(RuntimeError, match=r"npu_format_cast.*no graph"):
        with torch.npu.graph(torch.npu.NPUGraph()):
            torch_npu.npu_format_cast(weight, 29)


def test_a_plain_int8_weight_costs_a_conversion(torch_npu):
    ones = torch.ones(32, 32, dtype=torch.int8).npu()
    torch_npu.npu_quant_matmul(ones, ones.T, torch.ones(32).npu(), output_dtype=torch.float16)
    assert counters.snapshot()["format_conversions"] == 1


@pytest.mark.parametrize("name", [DECODE, SPLITFUSE, SPLITFUSE_V2])
def test_a_block_table_holds_5119_columns(torch_npu, name):
    call, expected = cases.paged_call(name)
    table = call["block_table"]

    def attend(columns):
        wide = torch.nn.functional.pad(table, (0, columns - table.shape[1]))
        getattr(torch_npu, name)(**call | {"block_table": wide})

    attend(5119)
    assert_near(call["out"], expected)
    with pytest.raises(RuntimeError, match="at most 5119, not 5120"):
        attend(5120)


@pytest.mark.parametrize("name", [SPLITFUSE, SPLITFUSE_V2])
def test_only_splitfuse_limits_the_size_of_a_cache(torch_npu, monkeypatch, name):
    monkeypatch.setattr(CARD, "chip", dataclasses.replace(CARD.chip, splitfuse_max_cache_bytes=99))
    torch_npu._npu_paged_attention(**cases.paged_call(DECODE)[0])
    with pytest.raises(RuntimeError, match="`key_cache` in bytes must be at most 99"):
        getattr(torch_npu, name)(**cases.paged_call(name)[0])


@pytest.mark.parametrize(
    ("length", "context", "block_size", "wrong_from"),
    [
        (40, 2048, 16, None),
        (30, 2078, 128, None),
        (130, 2178, 128, None),  # both tiles lie within a block
        (40, 2078, 128, 8),  # from the 8 rows that hold position 2,048
        (130, 2178, 64, 64),
    ],
)
def test_splitfuse_v2_is_not_causal_where_a_tile_crosses_a_block(
    torch_npu, length, context, block_size, wrong_from
):
    call, expected = cases.paged_call(SPLITFUSE_V2, [length], [context], block_size=block_size)
    torch_npu._npu_paged_attention_splitfuse_v2(**call)
    error = (call["out"].cpu() - expected).abs().amax((1, 2))
    wrong = (error > 1e-3).nonzero().flatten().tolist()
    assert wrong[:1] == ([] if wrong_from is None else [wrong_from])


@pytest.mark.parametrize(("head_size", "tile"), [(32, 128), (192, 80)])
def test_long_queries_take_a_code_path_of_their_own(torch_npu, change_settings, head_size, tile):
    change_settings(wrong_ops={SPLITFUSE + LONG_QUERIES})

    def is_right(length):
        call, expected = cases.paged_call(SPLITFUSE, [length], [length], head_size=head_size)
        torch_npu._npu_paged_attention_splitfuse(**call)
        return (call["out"].cpu() - expected).abs().max() < 1e-2

    assert (is_right(tile), is_right(tile + 1)) == (True, False)
