"""Checks the MoE operators' results, and the calls that each chip rejects."""

import pytest
import torch

EXPERTS = [[2, 0], [1, 2]]


def _route(torch_npu, **changes):
    x = torch.tensor([[1.0], [2.0]]).expand(2, 16).half().npu()
    options = {"expert_num": 3, "expert_tokens_num_flag": True} | changes
    return torch_npu.npu_moe_init_routing_v2(x, torch.tensor(EXPERTS).int().npu(), **options)


def test_the_310p_counts_cumulatively_and_unpermuting_undoes_the_order(torch_npu):
    rows, places, ends, _ = _route(torch_npu)
    assert (rows[:, 0].tolist(), places.tolist()) == ([1, 2, 1, 2], [2, 0, 1, 3])
    assert (ends.tolist(), ends.dtype) == ([1, 2, 4], torch.int32)
    shares = torch.tensor([[1, 2], [3, 4]]).half().npu()
    assert torch_npu.npu_moe_token_unpermute(rows, places, shares)[:, 0].tolist() == [3, 14]


def test_the_a2_leaves_other_workers_rows_unwritten(torch_npu, a2_chip):
    rows, places, counts, _ = _route(
        torch_npu, expert_tokens_num_type=1, active_expert_range=[0, 2]
    )
    assert (places.tolist(), counts.tolist()) == ([-1, 0, 1, -1], [1, 1])
    weight = torch.tensor([1.0, 10.0]).view(2, 1, 1).expand(2, 16, 4).half().npu()
    options = {"group_list": counts, "split_item": 2, "group_type": 0, "group_list_type": 1}
    (out,) = torch_npu.npu_grouped_matmul([rows], [weight], **options)
    assert out[:, 0].nan_to_num(-1).tolist() == [16, 320, -1, -1]
    with pytest.raises(RuntimeError, match="index is out of range"):
        torch_npu.npu_moe_token_unpermute(out, places, torch.ones(2, 2).half().npu())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"expert_tokens_num_type": 1}, "must be 0"),
        ({"active_expert_range": [0, 2]}, "all experts or none"),
        ({"expert_num": 2}, "beyond `expert_num`"),
    ],
)
def test_what_the_310ps_routing_refuses(torch_npu, changes, expected):
    with pytest.raises(RuntimeError, match=expected):
        _route(torch_npu, **changes)


@pytest.mark.parametrize(
    ("form", "outputs", "ends", "expected"),
    [
        (2, 16, [1, 4], "format NZ"),
        (29, 24, [1, 4], "16 must divide"),
        (29, 16, [1, 3], "cover every row"),
        (29, 16, [3, 1], "does not fit"),
    ],
)
def test_what_the_310ps_grouped_matmul_refuses(torch_npu, form, outputs, ends, expected):
    weight = torch_npu.npu_format_cast(torch.ones(2, 16, outputs).half().npu(), form)
    options = {"group_list": torch.tensor(ends).npu(), "split_item": 2, "group_type": 0}
    with pytest.raises(RuntimeError, match=expected):
        torch_npu.npu_grouped_matmul([torch.ones(4, 16).half().npu()], [weight], **options)
