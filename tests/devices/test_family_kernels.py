"""Every candidate for windows, encoders, experts and recurrent layers, on random batches."""

from functools import partial

import numpy as np
import pytest
import torch

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.native.moe import Routing, route
from ascend_overlay.devices.ops.attention import compare_packed, compare_paged
from ascend_overlay.devices.ops.mla import compare_selection
from ascend_overlay.devices.ops.samples import Samples
from ascend_overlay.devices.shapes import (
    AttentionShape,
    IndexerShape,
    MoEShape,
)
from ascend_overlay.devices.verification.confirm import largest_error
from tests.devices.shapes import HIDDEN_SIZE, OPS, candidates, confirm, shape_for

SEEDS = range(4)
ENCODER = {"encoder": AttentionShape(torch.float16, num_heads=2, num_kv_heads=2, head_size=64)}
EXPERTS = {
    "moe": MoEShape(torch.float16, HIDDEN_SIZE, num_experts=4, top_k=2, intermediate_size=32)
}


def _assert_all_agree(device, role, shape, compare, *args):
    for candidate in candidates(device, role, shape):
        if candidate.documented or device.name != "Ascend A2/A3":  # which refuses the others
            outcome = compare(Samples(device, shape.dtype), shape, candidate.kernel, *args)
            assert largest_error(outcome) <= OPS[role].tolerance(shape), candidate.name


def _lengths(seed):
    random = np.random.default_rng(seed)
    contexts = (2 ** random.uniform(0, 9.3, random.integers(2, 7))).astype(int)
    return random.integers(1, contexts + 1).tolist(), contexts.tolist()


@pytest.mark.parametrize(("seed", "window"), list(enumerate([1, 7, 128, 129, 300])))
def test_windows(device, seed, window):
    shape = shape_for(device, block_size=128, head_size=128, window=window)
    _assert_all_agree(
        device, "windowed", shape, partial(compare_paged, window=window), *_lengths(seed)
    )


def test_blocks_behind_a_window_are_never_named():
    table = np.array([[-1, -1, 7, 8], [5, 6, -1, -1]])
    batch = Batch(np.array([2, 20]), np.array([50, 20]), table, 16, window=17).within_window()
    assert (batch.block_table.tolist(), batch.context_lens.tolist()) == ([[7, 8], [5, 6]], [18, 20])


@pytest.mark.parametrize(("seed", "size"), list(enumerate([32, 64, 72, 80])))
def test_encoders(device, seed, size):
    shape, lengths = AttentionShape(device.dtypes[0], 2, 2, size), _lengths(seed)[1]
    _assert_all_agree(
        device, "bidirectional", shape, partial(compare_packed, causal=False), lengths
    )


@pytest.mark.parametrize(
    "layer", [(1, 1, 16), (24, 8, 48), (5, 2, 24), (4, 3, 32, True), (2, 1, 16, True)]
)
def test_experts(device, layer):
    shape = MoEShape(device.dtypes[0], HIDDEN_SIZE, *layer)
    _assert_all_agree(device, "experts", shape, OPS["experts"].trial)


def test_an_overflow_or_an_idle_worker_spoils_no_other_token(a2):
    shape = MoEShape(torch.bfloat16, HIDDEN_SIZE, 2, 2, 16, use_ep=True)
    x = torch.tensor([[torch.inf], [1], [1]]).expand(3, 128).bfloat16().npu()
    weights = torch.ones(2, 32, 128), torch.ones(2, 128, 16)
    shares = torch.ones(3, 2).npu()
    for candidate in candidates(a2, "experts", shape):
        prepared = [candidate.kernel.prepack(w.bfloat16().npu()) for w in weights]
        for experts, expected in ([[0, 2], [2, 1], [2, 2]], [2**18, 0]), ([[2, 2]] * 3, [0, 0]):
            out = candidate.kernel.apply(x, *prepared, shares, torch.tensor(experts).int().npu())
            assert out[1:, 0].tolist() == expected, candidate.name


def test_routing_keeps_to_the_best_groups_and_leaves_the_bias_out_of_the_shares():
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.5, 0.2, 0.3]])
    routing = Routing(top_k=2, sigmoid=True, renormalize=True, scale=2.0, groups=3, kept_groups=1)
    for bias, experts, shares in (
        (None, [0, 1], [1.8, 0.2]),  # the group with the best expert
        (torch.zeros(6), [2, 3], [1.2 / 1.1, 1 / 1.1]),  # that with the best two
        (torch.tensor([0, 0, 0, 0, 1.0, 0]), [4, 5], [0.8, 1.2]),
    ):
        found = route(scores.logit(), routing, bias)
        assert (found[0][0].tolist(), found[1][0].tolist()) == (pytest.approx(shares), experts)


@pytest.mark.parametrize(
    ("chip", "sizes", "operator", "role"),
    [
        ("npu", {"window": 64}, "_npu_paged_attention_splitfuse", "windowed"),
        ("npu", ENCODER, "_npu_flash_attention_unpad", "bidirectional"),
        ("npu", EXPERTS, "npu_moe_init_routing_v2", "experts"),
        ("npu", EXPERTS, "npu_grouped_matmul", "experts"),
    ],
)
def test_a_missing_operator_gives_way(request, change_settings, chip, sizes, operator, role):
    device = request.getfixturevalue(chip)
    sizes = {"block_size": 128, "head_size": 128} | sizes
    sound = confirm(device, **sizes)
    change_settings(missing_ops=frozenset([operator]))
    broken = confirm(device, **sizes)
    assert sound.warnings == []
    assert broken.names()[role] != sound.names()[role]
    assert any(f"for {role}, because" in warning for warning in broken.warnings)


def test_a_window_one_token_too_wide_is_caught(a2, torch_npu, monkeypatch):
    sound = torch_npu.npu_fused_infer_attention_score.out

    def wider(*args, pre_tokens=2**30, **kwargs):
        return sound(*args, pre_tokens=pre_tokens + 1, **kwargs)

    monkeypatch.setattr(torch_npu.npu_fused_infer_attention_score, "out", wider)
    names = confirm(a2, block_size=128, head_size=128, window=4096).names()
    assert (names["chunked_prefill"], names["windowed"]) == (
        "npu_fused_infer_attention_score",
        "torch",
    )


@pytest.mark.parametrize("outside", [-(2**30), -2, 2**30])
def test_an_indexer_that_names_no_position_is_wrong(cpu, outside):
    shape = IndexerShape(torch.float32, num_heads=2, head_size=16, top_k=16, block_size=16)
    sound = candidates(cpu, "select_tokens", shape)[-1].kernel

    def kernel(batch):
        return lambda *inputs: (found := sound(batch)(*inputs)).masked_fill(found < 0, outside)

    outcome = compare_selection(Samples(cpu, shape.dtype), shape, kernel, [1], [7])
    assert largest_error(outcome) >= 1
