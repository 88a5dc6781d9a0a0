"""The limits of the A2's operators for MLA. Their results are held to the trials' references."""

import pytest
import torch

pytestmark = pytest.mark.usefixtures("a2_chip")


def ones(*size, dtype=torch.bfloat16):
    return torch.ones(size, dtype=dtype).npu()


def _write(torch_npu, slots):
    tokens, caches = len(slots), (ones(2, 16, 1, 64) * 0, ones(2, 16, 1, 512) * 0)
    angles = ones(1, 1, tokens, 64), ones(1, 1, tokens, 64)
    inputs = ones(1, 1, tokens, 576), ones(512), *angles, torch.tensor(slots).npu()
    return torch_npu.npu_kv_rmsnorm_rope_cache(*inputs, *caches, cache_mode="PA")


def test_the_cache_write_skips_minus_one_and_gives_its_rows_only_if_asked(torch_npu):
    _, latents, _, rows = _write(torch_npu, [-1, 17, -1])
    assert latents.cpu().flatten(0, 2).any(1).nonzero().tolist() == [[17]]
    assert rows.cpu().isnan().all()


@pytest.mark.parametrize(
    ("slots", "message"),
    [([3, 3], "no slot twice"), ([32], "out of range"), ([-1] * 48, "at least 3 blocks")],
)
def test_the_cache_writes_limits(torch_npu, slots, message):
    with pytest.raises(RuntimeError, match=message):
        _write(torch_npu, slots)


def test_the_rotation_puts_even_channels_first_and_takes_no_strides(torch_npu):
    x, cos = torch.arange(128.0).bfloat16().view(1, 2, 1, 64).npu(), ones(1, 1, 1, 64)
    found = torch_npu.npu_interleave_rope(x, cos, cos * 0)[0, 0, 0]
    assert found.tolist() == [*range(0, 64, 2), *range(1, 64, 2)]
    with pytest.raises(RuntimeError, match="`x` must be contiguous"):
        torch_npu.npu_interleave_rope(ones(1, 2, 1, 192)[..., 128:], cos, cos)


@pytest.mark.parametrize(
    ("sizes", "message"), [((128, 512), "at most 65535"), ((2, 24), "16 must")]
)
def test_the_products_limits(torch_npu, sizes, message):
    with pytest.raises(RuntimeError, match=message):
        torch_npu.npu_transpose_batchmatmul(ones(1, *sizes), ones(*sizes, 16), perm_x1=(1, 0, 2))


@pytest.mark.parametrize(
    ("hidden", "rank", "heads", "message"),
    [
        (512, 1536, 2, "the hidden size must be"),
        (1024, 96, 2, "the query's rank must be"),
        (1024, 1536, 3, "the number of heads must be"),
        (1024, 1536, 2, "must be in format NZ"),
    ],
)
def test_the_prologs_limits(torch_npu, hidden, rank, heads, message):
    weights = ones(hidden, rank), ones(rank, heads * 192), ones(heads, 128, 512), ones(hidden, 576)
    others = (
        ones(rank),
        ones(512),
        ones(1, 64),
        ones(1, 64),
        ones(1, 16, 1, 512),
        ones(1, 16, 1, 64),
    )
    slots = ones(1, dtype=torch.int64)
    with pytest.raises(RuntimeError, match=message):
        torch_npu.npu_mla_prolog_v3(ones(1, hidden), *weights, *others, cache_index=slots)


def test_a_merge_takes_at_most_16_pieces(torch_npu):
    sums, outs = [ones(2, dtype=torch.float32)], [ones(2, 8)]
    out, lse = torch_npu.npu_attention_update(sums * 16, outs * 16, 0)
    assert (out.cpu().eq(1).all(), lse) == (True, None)
    with pytest.raises(RuntimeError, match="1 to 16"):
        torch_npu.npu_attention_update(sums * 17, outs * 17, 0)


def test_a_gather_takes_one_dtype(torch_npu):
    caches = ones(2, 16, 1, 512, dtype=torch.int8), ones(2, 16, 1, 64)
    numbers = ones(1, 1, dtype=torch.int32), ones(1, dtype=torch.int32)
    with pytest.raises(RuntimeError, match=r"`value_cache` must be torch\.int8"):
        torch_npu.npu_gather_pa_kv_cache(*caches, *numbers, *(x[0, :1].clone() for x in caches))
