import pytest
import torch

from tests.simulator.cases import assert_near, halves


def plain_norm(x, gamma):
    return x / (x.pow(2).mean(-1, keepdim=True) + 0.01).sqrt() * gamma


def test_rms_norm_sums_in_float32(torch_npu):
    # The squares overflow float16.
    x, gamma = halves(3, 2, 16) * 1000, halves(16)
    y, rstd = torch_npu.npu_rms_norm(x.npu(), gamma.npu(), 0.01)
    assert (y.dtype, rstd.dtype, rstd.shape) == (torch.float16, torch.float32, (3, 2, 1))
    assert_near(y, plain_norm(x.float(), gamma))
    assert_near(rstd.cpu() * x * gamma, y.cpu())


def test_add_rms_norm_returns_the_sum_and_no_usable_rstd(torch_npu):
    x1, x2, gamma = halves(3, 32) / 10, halves(3, 32) / 10, halves(32)
    y, rstd, total = torch_npu.npu_add_rms_norm(x1.npu(), x2.npu(), gamma.npu(), epsilon=0.01)
    assert_near(y, plain_norm(x1.float() + x2.float(), gamma))
    assert torch.equal(total.cpu(), x1 + x2)
    assert rstd.isnan().all()


def test_swiglu_gates_with_the_first_half_and_saturates(torch_npu):
    x = halves(3, 64)
    x[0] = 300
    gate, up = x[:, :32].float(), x[:, 32:].float()
    result = torch_npu.npu_swiglu(x.npu())
    assert (result[0] == 65504).all()
    assert_near(result[1:], (gate / (1 + (-gate).exp()) * up)[1:])


@pytest.mark.parametrize("size", [64, 128])
def test_rotary_turns_pairs_half_a_head_apart_in_place(torch_npu, size):
    query, key, angles = (
        halves(1, 5, 4, size),
        halves(1, 5, 2, size),
        torch.randn(1, 5, 1, size // 2),
    )
    cos, sin = (t.repeat(1, 1, 1, 2).half().npu() for t in (angles.cos(), angles.sin()))
    rotated = query.npu(), key.npu()
    returned = torch_npu.npu_apply_rotary_pos_emb(*rotated, cos, sin)
    for before, after, result in zip((query, key), rotated, returned, strict=True):
        turned = torch.complex(*before.float().chunk(2, -1)) * torch.exp(1j * angles)
        assert result is after
        assert_near(after, torch.cat([turned.real, turned.imag], -1))


HEADS, TABLE = (1, 3, 2, 64), (1, 3, 1, 64)


@pytest.mark.parametrize(
    ("name", "shapes", "options", "rule"),
    [
        ("npu_rms_norm", [(2, 8), (8,)], {}, "at least 32 bytes"),
        ("npu_rms_norm", [(2, 32), (16,)], {}, "`gamma` must have shape"),
        ("npu_add_rms_norm", [(2, 32), (1, 32), (32,)], {}, "`x2` must have shape"),
        ("npu_swiglu", [(2, 48)], {}, "32 must divide"),
        ("npu_swiglu", [(3, 32)], {"dim": 0}, "two equal halves"),
        ("npu_apply_rotary_pos_emb", [(1, 3, 1, 32)] * 4, {}, "head size must be one of"),
        ("npu_apply_rotary_pos_emb", [(3, 1, 64)] * 4, {}, "`query` must have shape"),
        ("npu_apply_rotary_pos_emb", [HEADS] * 4, {}, "`cos` must have shape"),
        ("npu_apply_rotary_pos_emb", [TABLE] * 4, {"rotary_mode": "interleave"}, "'half'"),
        ("npu_apply_rotary_pos_emb", [TABLE] * 4, {"layout": "TND"}, "'BSND'"),
    ],
)
def test_a_bad_shape_or_mode_is_refused(torch_npu, name, shapes, options, rule):
    with pytest.raises(RuntimeError, match=f"^{name}: .*{rule}"):
        getattr(torch_npu, name)(*(halves(*shape).npu() for shape in shapes), **options)


def test_a_norm_wants_floats_of_one_dtype_on_the_device(torch_npu):
    x, gamma = halves(2, 32).npu(), halves(32).npu()
    with pytest.raises(RuntimeError, match=r"`gamma` must be torch\.float16"):
        torch_npu.npu_rms_norm(x, gamma.float())
    with pytest.raises(RuntimeError, match="`gamma` must be a tensor on the device"):
        torch_npu.npu_rms_norm(x, gamma.cpu())
    with pytest.raises(RuntimeError, match="`input` must be a float of 16 or 32 bits"):
        torch_npu.npu_rms_norm(x.int(), gamma)
