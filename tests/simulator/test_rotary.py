"""The A2's rotary operators, and the limit on heads of the one that both chips have."""

import pytest
import torch

from tests.simulator.cases import assert_near, halves


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_mul_turns_each_pair(torch_npu, a2_chip, mode):
    x, angles = halves(1, 5, 3, 80), torch.randn(1, 5, 1, 40)
    order = torch.arange(80) if mode == "half" else torch.arange(80).view(2, 40).T.flatten()
    cos, sin = (t.repeat(1, 1, 1, 2)[..., order].half() for t in (angles.cos(), angles.sin()))
    found = torch_npu.npu_rotary_mul(x[..., order].npu(), cos.npu(), sin.npu(), mode)
    turned = torch.complex(*x.float().chunk(2, -1)) * torch.exp(1j * angles)
    assert_near(found, torch.cat([turned.real, turned.imag], -1)[..., order])


@pytest.mark.parametrize(
    ("cache_mode", "axes"), [("default", [0] * 11 + [1] * 11 + [2] * 10), ("interleave", [0, 1, 2])]
)
def test_mrope_gives_each_frequency_one_of_three_positions(torch_npu, a2_chip, cache_mode, axes):
    # A table whose cosines are the position, and whose sines are 0.
    table = torch.arange(3.0)[:, None] * (torch.arange(64) < 32)
    arguments = torch.arange(3)[:, None], torch.ones(1, 96), torch.ones(1, 96), table
    query, _ = torch_npu.npu_mrope(
        *(x.npu() for x in arguments), 96, mrope_section=[11, 11, 10], cache_mode=cache_mode
    )
    assert query.cpu()[0].tolist() == (axes * 11)[:32] * 2 + [1] * 32


@pytest.mark.parametrize(
    ("head_size", "rotary_size", "last", "options", "rule"),
    [
        (80, 64, 0, {}, "32 must divide"),
        (64, 96, 0, {}, "no wider than a head"),
        (64, 64, 4, {}, "outside the table"),
        (64, 64, 0, {"cache_mode": "interleave"}, "`cache_mode` must be one of"),
        (64, 64, 0, {"rotary_mode": "interleave"}, "`rotary_mode` must be one of"),
        (64, 64, 0, {"mrope_section": [10, 11, 11]}, "`mrope_section` must be one of"),
        (64, 64, 0, {"mrope_section": [16, 24, 24]}, "half the rotary size"),
    ],
)
def test_mrope_has_its_limits(torch_npu, a2_chip, head_size, rotary_size, last, options, rule):
    positions = torch.full((3, 1) if "mrope_section" in options else (1,), last).npu()
    heads, table = halves(1, head_size).npu(), halves(4, rotary_size).npu()
    with pytest.raises(RuntimeError, match=f"^npu_mrope: .*{rule}"):
        torch_npu.npu_mrope(positions, heads, heads, table, head_size, **options)


@pytest.mark.parametrize(
    ("heads", "size", "rule"), [(1000, 2, "fewer than 1000"), (1, 896, "below 896")]
)
def test_rotary_mul_has_its_limits(torch_npu, a2_chip, heads, size, rule):
    table = halves(1, 1, size).npu()
    with pytest.raises(RuntimeError, match=f"^npu_rotary_mul: .*{rule}"):
        torch_npu.npu_rotary_mul(halves(1, heads, size).npu(), table, table)


@pytest.mark.parametrize(
    ("chip", "dtype", "most"), [("npu", torch.float16, 204), ("a2", torch.bfloat16, 76)]
)
def test_one_tokens_heads_must_fit_the_unified_buffer(request, torch_npu, chip, dtype, most):
    request.getfixturevalue(chip)

    def rotate(heads):
        tensors = (torch.ones(1, 1, count, 128, dtype=dtype) for count in (heads - 1, 1, 1, 1))
        torch_npu.npu_apply_rotary_pos_emb(*(x.npu() for x in tensors))

    rotate(most)
    with pytest.raises(RuntimeError, match="unified buffer"):
        rotate(most + 1)
