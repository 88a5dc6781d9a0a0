import copy

import pytest
import torch
from torch.nn.functional import linear

from ascend_overlay.simulator import counters
from tests.simulator.cases import assert_near, halves, nz


def format_counts():
    counts = counters.snapshot()
    return counts["nz_matmuls"], counts["format_conversions"]


def test_the_format_belongs_to_the_storage(torch_npu):
    values = halves(5, 7)
    weight = nz(values)
    parameter = torch.nn.Parameter(values.npu())
    assert torch_npu.get_npu_format(parameter) == 2
    parameter.data = weight
    for tensor in (parameter, torch.nn.Parameter(weight), weight.t(), copy.deepcopy(weight)):
        assert torch_npu.get_npu_format(tensor) == 29
    plain = torch_npu.npu_format_cast(weight, 2)
    assert torch_npu.get_npu_format(plain) == 2
    assert torch.equal(plain.cpu(), values)
    assert counters.snapshot()["launches"]["npu_format_cast"] == 2
    assert format_counts() == (0, 0)


@pytest.mark.parametrize(
    ("dtype", "nbytes"), [(torch.float16, 3 * 32 * 48 * 2), (torch.int8, 3 * 32 * 64)]
)
def test_padding_takes_memory(torch_npu, dtype, nbytes):
    tensor = torch_npu.empty_with_format(size=(3, 17, 33), dtype=dtype, device="npu", acl_format=29)
    assert tensor.shape == (3, 17, 33)
    assert counters.snapshot()["largest_allocation"] == nbytes


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("rows", [24, 20000])
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_linear_is_native_on_an_nz_weight(torch_npu, batch, rows, with_bias):
    x, weight, bias = halves(*batch, 40), halves(rows, 40), halves(rows)
    result = linear(x.npu(), nz(weight), bias.npu() if with_bias else None)
    assert format_counts() == (1, 0)
    assert result.dtype == torch.float16
    expected = x.float() @ weight.float().t() + bias * with_bias
    torch.testing.assert_close(result.cpu().float(), expected, atol=1e-2, rtol=2e-3)


def test_filling_a_whole_nz_tensor_converts_nothing(torch_npu):
    cache = nz(halves(2, 16, 16))
    cache.zero_().fill_(3)
    assert format_counts() == (0, 0)
    assert_near(cache, torch.full((2, 16, 16), 3))


@pytest.mark.parametrize(
    "touch",
    [
        lambda t: t + 1,
        lambda t: t.cpu(),
        lambda t: t[0].zero_(),
        lambda t: t[[0, 2]],
        lambda t: t.copy_(halves(32, 16)),
        lambda t: linear(halves(2, 16).npu(), t[:16]),
        lambda t: t @ halves(16, 2).npu(),
    ],
)
def test_any_other_use_converts(torch_npu, touch):
    tensor = nz(halves(32, 16))
    touch(tensor)
    assert format_counts() == (0, 1)
    assert torch_npu.get_npu_format(tensor) == 29


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_only_a_plain_storage_can_be_seen_as_bytes(torch_npu, dtype):
    plain = halves(16, 16).npu()
    raw = torch.empty(0, dtype=dtype, device="npu")
    assert torch.equal(raw.set_(plain.untyped_storage()), plain.view(dtype).flatten())
    with pytest.raises(RuntimeError, match=r"aten::set_: an NZ storage .* cannot be viewed"):
        raw.set_(nz(plain).untyped_storage())
    with pytest.raises(RuntimeError, match=r"aten::view: an NZ storage .* cannot be viewed"):
        nz(plain).view(dtype)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"dtype": torch.float32}, "16-bit floats or int8"),
        ({"dtype": torch.bfloat16}, "no bfloat16"),
        ({"size": (16,)}, "two dimensions"),
        ({"size": (1, 16)}, "no side of 1"),
        ({"acl_format": 3}, "format must be 2"),
        ({"device": "cpu"}, "must be an NPU"),
    ],
)
def test_what_cannot_be_nz_is_refused(torch_npu, change, rule):
    call = {"size": (16, 16), "dtype": torch.float16, "device": "npu", "acl_format": 29}
    with pytest.raises(RuntimeError, match=f"^empty_with_format: .*{rule}"):
        torch_npu.empty_with_format(**call | change)


def test_a_cast_refuses_float32_and_the_host(torch_npu):
    with pytest.raises(RuntimeError, match="npu_format_cast: NZ holds 16-bit floats or int8"):
        nz(torch.ones(16, 16))
    with pytest.raises(RuntimeError, match="npu_format_cast: the tensor must be on the device"):
        torch_npu.npu_format_cast(halves(16, 16), 29)


def test_without_internal_formats_a_tensor_stays_plain(torch_npu):
    torch.npu.config.allow_internal_format = False
    with pytest.warns(UserWarning, match="allow_internal_format"):
        assert torch_npu.get_npu_format(nz(halves(16, 16))) == 2


def test_a_plain_tensor_pointed_into_an_nz_one_shares_its_values(torch_npu):
    values, new = halves(4, 32, 16), halves(32, 16)
    cache, window = nz(values), halves(32, 16).npu()
    torch_npu.npu_change_data_ptr(window, cache, 2 * 32 * 16)
    assert torch.equal(window.cpu(), values[2])
    torch_npu.copy_memory_(window, new.npu())
    assert format_counts() == (0, 0)
    values[2] = new
    assert torch.equal(cache.cpu(), values)


@pytest.mark.parametrize(
    ("arguments", "rule"),
    [
        (lambda w: (w, nz(halves(2, 16, 32)), 0), "one tile wide"),
        (lambda w: (w, nz(halves(2, 24, 16)), 0), "no padding"),
        (lambda w: (w, nz(halves(2, 16, 16)), 257), "out of range"),
        (lambda w: (w, nz(halves(2, 16, 16)), -1), "out of range"),
        (lambda w: (w, halves(2, 16, 16), 0), "on the device"),
        (lambda w: (w.float(), nz(halves(2, 16, 16)), 0), "dtypes must match"),
        (lambda w: (w.char(), w.char(), 0), "not torch.int8"),
        (lambda w: (w[:8], nz(halves(2, 16, 16)), 0), "all of its storage"),
        (lambda w: (nz(w), nz(halves(2, 16, 16)), 0), "must be ND"),
    ],
)
def test_a_window_that_would_misread_is_refused(torch_npu, arguments, rule):
    with pytest.raises(RuntimeError, match=f"^npu_change_data_ptr: .*{rule}"):
        torch_npu.npu_change_data_ptr(*arguments(halves(16, 16).npu()))


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (nz, "must be ND"),
        (lambda t: t.t(), "contiguous"),
        (lambda t: t[:8], "sizes must match"),
        (lambda t: t.short(), "dtypes must match"),
        (lambda t: t.cpu(), "on the device"),
    ],
)
def test_a_copy_of_bytes_takes_only_plain_tensors_that_are_alike(torch_npu, change, rule):
    plain, changed = halves(16, 16).npu(), change(halves(16, 16).npu())
    for pair in (plain, changed), (changed, plain):
        with pytest.raises(RuntimeError, match=f"^copy_memory_: .*{rule}"):
            torch_npu.copy_memory_(*pair)
