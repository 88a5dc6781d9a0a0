"""Checks the routers, the quantized matmuls and the norms that quantize, on worked examples."""

import math

import pytest
import torch

from ascend_overlay.simulator import counters

ENCODED_ONE = 0x3F800000  # the bits of 1.0


def _ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).npu()


def test_the_softmax_router_does_not_renormalize_and_numbers_by_column(torch_npu):
    logits = torch.tensor([[1.0, 4, 3, 2], [1, 1, 1, 1]]).log().half().npu()
    weights, experts, numbers = torch_npu.npu_moe_gating_top_k_softmax(logits, k=2)
    assert weights.flatten().tolist() == pytest.approx([0.4, 0.3, 0.25, 0.25], abs=1e-3)
    assert (experts.tolist(), numbers.tolist()) == ([[1, 2], [0, 1]], [[0, 2], [1, 3]])


@pytest.mark.parametrize(
    ("mode", "experts", "weights"), [(0, [0, 1], [1.8, 0.2]), (1, [3, 4], [1.2 / 1.1, 1 / 1.1])]
)
def test_a_group_counts_by_its_best_expert_or_its_best_two(
    torch_npu, a2_chip, mode, experts, weights
):
    logits = torch.tensor([[0.9, 0.1, 0.05, 0.6, 0.5, 0.1]]).logit().npu()
    options = {"group_count": 2, "norm_type": 1, "routed_scaling_factor": 2}
    found = torch_npu.npu_moe_gating_top_k(logits, 2, group_select_mode=mode, **options)
    assert (found[0][0].tolist(), found[1][0].tolist()) == (pytest.approx(weights), experts)


def _int4_matmul(torch_npu, inputs=256, correction=0.0, **changes):
    packed = torch.full((inputs, 1), 0x0000_08F1, dtype=torch.int32).npu()  # 1, -1, -8, 0, ...
    options = {
        "offset": _ones(8) * correction,
        "pertoken_scale": _ones(1, 1),
        "output_dtype": torch.float16,
        "group_sizes": [0, 0, 256],
    }
    scale = torch.full((max(inputs // 256, 1), 8), ENCODED_ONE).npu()
    x = torch.full((1, inputs), 9, dtype=torch.int8).npu()
    return torch_npu.npu_quant_matmul(x, packed, scale, **options | changes)


def test_an_int4_matmul_reads_the_lowest_bits_first_and_takes_8_from_each_input(torch_npu, a2_chip):
    assert _int4_matmul(torch_npu, correction=2.0)[0, :4].tolist() == [258, -254, -2046, 2]


def _int4_experts(torch_npu, groups=(0, 2), inputs=512, scales=2, **changes):
    options = {
        "bias": [_ones(2, 8) * 0],
        "scale": [torch.full((2, scales, 8), ENCODED_ONE).npu()],
        "per_token_scale": [_ones(2)],
        "group_list": torch.tensor(groups).npu(),
        "output_dtype": torch.float16,
    }
    x, weight = _ones(2, inputs, dtype=torch.int8), _ones(2, inputs, 1, dtype=torch.int32)
    return torch_npu.npu_grouped_matmul(
        [x], [weight], split_item=2, group_type=0, **options | changes
    )


def test_a_grouped_matmul_reads_no_idle_expert(torch_npu, a2_chip):
    def bytes_read(groups):
        counters.reset()
        _int4_experts(torch_npu, groups, group_list_type=1)
        return counters.snapshot()["bytes_read"]["npu_grouped_matmul"]

    # The weight, two groups of scales and the correction.
    assert bytes_read((1, 1)) - bytes_read((0, 2)) == 512 * 4 + 2 * 8 * 8 + 8 * 4


def _swiglu(torch_npu, form=29, outputs=32):
    torch_npu.npu.config.allow_internal_format = True
    weight = torch_npu.npu_format_cast(_ones(2, 16, outputs, dtype=torch.int8), form)
    x, ends = _ones(3, 16, dtype=torch.int8), torch.tensor([1, 2]).npu()
    return torch_npu.npu_grouped_matmul_swiglu_quant(
        x, weight, ends, _ones(2, outputs), _ones(3) / 8
    )


def test_the_fused_swiglu_takes_ends_and_rounds_each_row(torch_npu, a2_chip):
    values, scales, _ = _swiglu(torch_npu)
    assert values[:2].cpu().unique().tolist() == [127]
    assert scales.tolist() == pytest.approx(
        [4 / (1 + math.exp(-2)) / 127] * 2 + [math.nan], nan_ok=True
    )


def _static_norm(torch_npu, width=32, dtype=torch.float16):
    x, residual, gamma, beta = (_ones(width, dtype=dtype) * n for n in (3, 1, 2, 0.5))
    steps, zeros = _ones(width) / 10, _ones(width, dtype=torch.int32)
    return torch_npu.npu_add_rms_norm_quant(x[None], residual[None], gamma, steps, zeros, beta)


def test_a_norm_adds_its_bias_before_it_rounds(torch_npu):
    values, _, total = _static_norm(torch_npu)
    assert (values[0, 0].item(), total[0, 0].item()) == (26, 4)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda npu: npu.npu_moe_gating_top_k(_ones(1, 8), 2), "lacks this operator"),
        (lambda npu: npu.npu_moe_gating_top_k_softmax(_ones(1, 8)), "must be torch.float16"),
        (lambda npu: npu.npu_moe_gating_top_k_softmax(_ones(1025, 8).half()), "1024 tokens"),
        (lambda npu: npu.npu_dynamic_quant(_ones(1, 48).half()), "32 must divide"),
        (lambda npu: _static_norm(npu, width=16), "at least 32"),
        (_int4_matmul, "takes no int4"),
        (_int4_experts, "float16 only"),
    ],
)
def test_what_the_310p_refuses(torch_npu, call, expected):
    with pytest.raises(RuntimeError, match=expected):
        call(torch_npu)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda npu: npu.npu_moe_gating_top_k(_ones(1, 8), 2, group_count=4), "over 2 experts"),
        (lambda npu: npu.npu_moe_gating_top_k(_ones(1, 512), 2, group_count=128), "padded to 32"),
        (lambda npu: npu.npu_moe_gating_top_k(_ones(1, 8), 5, group_count=2), "chosen groups"),
        (lambda npu: npu.npu_moe_gating_top_k(_ones(1, 8), 2, bias=_ones(8).half()), "float32"),
        (lambda npu: npu.npu_moe_gating_top_k(_ones(1, 8), 2, renorm=1), "must be 0"),
        (lambda npu: _int4_matmul(npu, inputs=128), "256 must divide"),
        (lambda npu: _int4_matmul(npu, inputs=29696), "at most 29575"),
        (lambda npu: _int4_matmul(npu, offset=None), "needs `offset`"),
        (lambda npu: _int4_experts(npu, groups=(1, 2), group_list_type=0), "does not fit"),
        (lambda npu: _int4_experts(npu, scales=4), "one for every 256"),
        (lambda npu: _int4_experts(npu, inputs=18688, scales=1), "at most 18432"),
        (lambda npu: _swiglu(npu, form=2), "format NZ"),
        (lambda npu: _swiglu(npu, outputs=10272), "at most 10240"),
        (lambda npu: _static_norm(npu, dtype=torch.bfloat16), "must be torch.bfloat16"),
    ],
)
def test_what_the_a2_refuses(torch_npu, a2_chip, call, expected):
    with pytest.raises(RuntimeError, match=expected):
        call(torch_npu)
