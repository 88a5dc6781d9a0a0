"""Checks the A2's cache and attention operators against attention written out in full."""

import pytest
import torch

pytestmark = pytest.mark.usefixtures("a2_chip")

HEADS, KV_HEADS, SIZE, BLOCK = 4, 2, 128, 128
QUERIES, CONTEXTS = [3, 20], [130, 20]
TABLE = [[2, 0], [1, 9]]  # the 9 is out of range, and not in use


def _npu(values, dtype=None):
    return torch.as_tensor(values, dtype=dtype).to("npu")


def _expected(query, key, value, behind=10**6, ahead=0):
    key, value = (x.float().repeat_interleave(HEADS // KV_HEADS, 1) for x in (key, value))
    distance = torch.arange(len(key)) - torch.arange(len(key) - len(query), len(key))[:, None]
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * 0.1
    scores[:, (distance > ahead) | (distance < -behind)] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


@pytest.fixture
def case(torch_npu):
    """Return the requests' tensors, and a paged call that serves them."""
    query = torch.randn(sum(QUERIES), HEADS, SIZE).bfloat16()
    key, value = torch.randn(2, sum(CONTEXTS), KV_HEADS, SIZE).bfloat16()
    cache = [torch.empty(3, BLOCK, KV_HEADS, SIZE, dtype=key.dtype, device="npu") for _ in "kv"]
    slots = _npu([*range(256, 384), 0, 1, *range(128, 148)], torch.int32)
    torch_npu.npu_scatter_pa_kv_cache(_npu(key), _npu(value), *cache, slots, cache_mode="Norm")
    assert torch.equal(cache[1].cpu()[2], value[:BLOCK])
    requests = list(
        zip(query.split(QUERIES), key.split(CONTEXTS), value.split(CONTEXTS), strict=True)
    )
    return requests, {
        "query": _npu(query),
        "key": cache[0].flatten(2),
        "value": cache[1].flatten(2),
        "atten_mask": _npu(torch.ones(2048, 2048, dtype=torch.int8).triu(1)),
        "actual_seq_lengths": [3, 23],
        "actual_seq_lengths_kv": CONTEXTS,
        "block_table": _npu(TABLE, torch.int32),
        "block_size": BLOCK,
        "num_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "scale": 0.1,
        "input_layout": "TND",
        "sparse_mode": 3,
    }


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize(
    ("changes", "reach"),
    [
        ({}, {}),
        ({"sparse_mode": 4, "pre_tokens": 7, "next_tokens": 0}, {"behind": 7}),
        ({"sparse_mode": 0, "atten_mask": None}, {"ahead": 10**6}),
    ],
)
def test_fused_attention(torch_npu, case, paged, changes, reach):
    requests, call = case
    if not paged:
        _, key, value = (_npu(torch.cat(parts)) for parts in zip(*requests, strict=True))
        call |= {"key": key, "value": value, "actual_seq_lengths_kv": [130, 150]}
        del call["block_table"]
    found, _ = torch_npu.npu_fused_infer_attention_score(**call | changes)
    expected = torch.cat([_expected(*request, **reach) for request in requests])
    torch.testing.assert_close(found.cpu(), expected.bfloat16())


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda c: {"input_layout": "BSH"}, "'BSH' is not simulated"),
        (lambda c: {"actual_seq_lengths": QUERIES}, "must be cumulative"),
        (lambda c: {"actual_seq_lengths": torch.tensor([3, 23])}, "list of Python integers"),
        (lambda c: {"actual_seq_lengths_kv": [130, 150]}, "block 9 is out of range"),
        (lambda c: {"atten_mask": 1 - c["atten_mask"]}, "1 above the diagonal"),
        (lambda c: {"atten_mask": None}, "`atten_mask` must be a tensor on the device"),
        (lambda c: {"block_table": c["block_table"].cpu()}, "on the device"),
        (lambda c: {"block_size": 24}, "`block_size` must be a multiple of 16 up to 1024"),
        (lambda c: {"key": c["key"].half()}, "`key` must be torch.bfloat16"),
        (lambda c: {"query": c["query"][..., :64]}, r"head size must be one of \(128, 192\)"),
    ],
)
def test_what_fused_attention_refuses(torch_npu, case, change, expected):
    _, call = case
    with pytest.raises(RuntimeError, match=expected):
        torch_npu.npu_fused_infer_attention_score(**call | change(call))


@pytest.fixture
def with_sinks(case):
    """Return `case` for the operator's second version, which renames its arguments."""
    requests, call = case
    names = {
        "actual_seq_lengths": "actual_seq_qlen",
        "actual_seq_lengths_kv": "actual_seq_kvlen",
        "num_heads": "num_query_heads",
        "scale": "softmax_scale",
    }
    sinks = _npu(torch.linspace(0, 6, HEADS).bfloat16())
    return requests, {names.get(key, key): x for key, x in call.items()} | {"learnable_sink": sinks}


def test_a_sink_is_one_more_score_with_no_value(torch_npu, with_sinks):
    requests, call = with_sinks
    found, _ = torch_npu.npu_fused_infer_attention_score_v2(**call)
    sinks = call["learnable_sink"].cpu().float()[:, None]
    for row, (query, *context) in zip((2, 22), requests, strict=True):  # which see all
        key, value = (x.float().repeat_interleave(HEADS // KV_HEADS, 1) for x in context)
        scores = 0.1 * torch.einsum("hd,khd->hk", query[-1].float(), key)
        weights = torch.cat((scores, sinks), 1).softmax(1)[:, :-1]
        expected = torch.einsum("hk,khd->hd", weights, value)
        torch.testing.assert_close(found[row].cpu(), expected.bfloat16())


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda c: {"input_layout": "BSND"}, "`learnable_sink` takes 'TND'"),
        (lambda c: {"learnable_sink": c["learnable_sink"].float()}, "must be torch.bfloat16"),
        (lambda c: {"query": c["query"].repeat(1, 1, 2)}, r"must be one of \(64, 128\)"),
    ],
)
def test_what_sinks_refuse(torch_npu, with_sinks, change, expected):
    _, call = with_sinks
    with pytest.raises(RuntimeError, match=expected):
        torch_npu.npu_fused_infer_attention_score_v2(**call | change(call))


def test_a_request_of_several_tokens_in_bsnd(torch_npu, case):
    requests, call = case
    call |= {"query": call["query"][None, :3], "block_table": call["block_table"][:1]}
    call |= {"input_layout": "BSND", "actual_seq_lengths": None, "actual_seq_lengths_kv": [130]}
    found, _ = torch_npu.npu_fused_infer_attention_score(**call)
    torch.testing.assert_close(found[0].cpu(), _expected(*requests[0]).bfloat16())
    with pytest.raises(RuntimeError, match="must be a multiple of 128 up to 512"):
        torch_npu.npu_fused_infer_attention_score(**call | {"block_size": 64})


def test_the_gated_activations_with_their_defaults(torch_npu):
    x = _npu(torch.tensor([[9.0, -9.0, 1.0, 2.0]]))
    clipped = [7 * torch.tensor(7 * 1.702).sigmoid() * -6, torch.tensor(1.702).sigmoid() * 3]
    torch.testing.assert_close(torch_npu.npu_clipped_swiglu(x).cpu(), torch.tensor([clipped]))
    gelu = torch.tensor([[0.841192, 1.954598]])  # of the second half, by tanh
    found = [each.cpu() for each in torch_npu.npu_geglu(x)]
    torch.testing.assert_close(found, [gelu * torch.tensor([9, -9]), gelu])


def test_decode_takes_its_lengths_on_the_host(torch_npu, case):
    requests, call = case
    query = call["query"][[2, 22]]
    out, lengths = torch.empty_like(query), torch.tensor(CONTEXTS, dtype=torch.int32)
    cache = [call[name].unflatten(2, (KV_HEADS, SIZE)) for name in ("key", "value")]
    leading = query, *cache, KV_HEADS, HEADS, 0.1, call["block_table"]
    torch_npu._npu_paged_attention(*leading, lengths, out)
    expected = torch.stack([_expected(*request)[-1] for request in requests])
    torch.testing.assert_close(out.cpu(), expected.bfloat16())
    with pytest.raises(RuntimeError, match="`context_lens` must be a tensor on the host"):
        torch_npu._npu_paged_attention(*leading, _npu(lengths), out)


def test_the_310ps_operators_and_cache_mode_are_refused(torch_npu):
    with pytest.raises(RuntimeError, match="Ascend910B3 lacks this operator"):
        torch_npu._npu_flash_attention_v3()
    with pytest.raises(RuntimeError, match="'PA_NZ' does not fit"):
        torch_npu.npu_scatter_pa_kv_cache(*[torch.ones(1, device="npu")] * 5)
