import pytest
import torch

from tests.simulator import cases
from tests.simulator.cases import (
    DECODE,
    FLASH,
    FLASH_V3,
    SPLITFUSE,
    SPLITFUSE_V2,
    WRITE,
    causal,
    ints,
    nz,
    tiled,
)


def to_host(tensor):
    return tensor.cpu()


def to_plain(tensor):
    return tensor.cpu().npu()


def strided(tensor):
    return torch.stack([tensor, tensor], dim=1)[:, 0]


def strided_nz(tensor):
    return nz(torch.stack([tensor, tensor], dim=1))[:, 0]


# The operator, the argument to corrupt, how, and the rule that it then breaks.
SPOILED = [
    (WRITE, "slot_indices", to_host, "`slot_indices` must be a tensor on the device"),
    (WRITE, "slot_indices", torch.Tensor.long, "must be torch.int32"),
    (WRITE, "slot_indices", lambda t: t + 1, "slot 48 is out of range"),
    (WRITE, "slot_indices", lambda t: t[:2], r"must have shape \[3\]"),
    (WRITE, "key", torch.Tensor.float, "must be torch.float16"),
    (WRITE, "value", lambda t: t[..., :16], "`value` must have shape"),
    (WRITE, "key_cache", to_plain, "must be in format NZ"),
    (WRITE, "key_cache", lambda t: nz(t.cpu().flatten(1)).view(t.shape), "cast in this shape"),
    (WRITE, "value_cache", strided_nz, "must be contiguous"),
    (DECODE, "query", to_host, "`query` must be a tensor on the device"),
    (DECODE, "context_lens", to_host, "`context_lens` must be a tensor on the device"),
    (DECODE, "context_lens", torch.Tensor.long, "must be torch.int32"),
    (DECODE, "context_lens", torch.zeros_like, "holds 0"),
    (DECODE, "context_lens", lambda t: t + 12, "holds 49.* room for 1 to 48"),
    (DECODE, "block_table", to_host, "`block_table` must be a tensor on the device"),
    (DECODE, "block_table", torch.Tensor.long, "must be torch.int32"),
    (DECODE, "block_table", lambda t: torch.full_like(t, 9), "block 9 is out of range"),
    (DECODE, "block_table", lambda t: torch.full_like(t, -1), "block -1 is out of range"),
    (DECODE, "num_kv_heads", lambda _: 3, "must divide"),
    (DECODE, "num_kv_heads", lambda _: 4, "`key_cache` must have shape"),
    (DECODE, "out", strided, "`out` must be contiguous"),
    (DECODE, "out", nz, "`out` must be in format ND"),
    (SPLITFUSE, "seq_len", lambda t: t.npu(), "`seq_len` must be a tensor on the host"),
    (SPLITFUSE, "seq_len", torch.Tensor.long, "must be torch.int32"),
    (SPLITFUSE, "seq_len", lambda t: t.cumsum(0).int(), "sums to 37, not the 26 tokens"),
    (SPLITFUSE, "seq_len", lambda _: ints([6, 0, 20], "cpu"), "above 0"),
    (SPLITFUSE, "seq_len", lambda _: ints([6, 20], "cpu"), "must have 3 entries"),
    (SPLITFUSE, "context_lens", lambda t: t - 1, "19 is below 20"),
    (SPLITFUSE, "mask", to_host, "`mask` must be a tensor on the device"),
    (SPLITFUSE, "mask", to_plain, "must be in format NZ"),
    (SPLITFUSE, "mask", lambda _: tiled(causal(26, 32)), "32 columns, but a context has 37"),
    (SPLITFUSE, "mask", lambda _: tiled(causal(16, 48)), "`mask` must have shape"),
    (SPLITFUSE_V2, "mask", nz, "must be in format ND"),
    (SPLITFUSE_V2, "mask", lambda t: t[:64, :64], r"shape \[2048, 2048\]"),
    (SPLITFUSE_V2, "mask", lambda t: t * 100, "must hold -10000 above the diagonal"),
    (SPLITFUSE_V2, "mask_type", lambda _: 3, "must be 5"),
    (FLASH, "seq_len", lambda t: t.npu(), "on the host"),
    (FLASH, "mask", lambda _: tiled(causal(32, 32)), "side of 32, but a sequence has 35"),
    (FLASH, "mask", lambda _: tiled(causal(48, 64)), "must be square"),
    (FLASH, "out", strided, "`out` must be contiguous"),
    (FLASH_V3, "mask", to_plain, "must be in format NZ"),
    (FLASH_V3, "mask", lambda t: t.zero_(), "must hold -inf above the diagonal"),
    (FLASH_V3, "mask_type", lambda _: 5, "must be 3"),
]

OVERSIZED = [
    (FLASH, {"head_size": 24}, "head size must be a positive multiple of 16"),
    (DECODE, {"head_size": 272}, "head size must be at most 256"),
    (DECODE, {"block_size": 8}, "block size must be a positive multiple of 16"),
    (DECODE, {"block_size": 128, "head_size": 256}, "times head size must be at most 16384"),
    (SPLITFUSE, {"block_size": 256}, "block size must be at most 128"),
    (SPLITFUSE, {"heads": 258}, "`num_heads` must be at most 256"),
    (SPLITFUSE, {"heads": 130, "head_size": 128}, "`num_heads` times head size"),
    (SPLITFUSE, {"lengths": [1] * 2001, "contexts": [1] * 2001}, "requests must be at most 2000"),
]


@pytest.mark.parametrize(("name", "argument", "spoil", "rule"), SPOILED)
def test_a_bad_argument_is_refused(torch_npu, name, argument, spoil, rule):
    call = cases.write_call() if name == WRITE else cases.attention_call(name)[0]
    call[argument] = spoil(call.get(argument))
    with pytest.raises(RuntimeError, match=f"^{name}: .*{rule}"):
        getattr(torch_npu, name)(**call)


@pytest.mark.parametrize(("name", "sizes", "rule"), OVERSIZED)
def test_a_size_beyond_the_limits_is_refused(torch_npu, name, sizes, rule):
    call, _ = cases.attention_call(name, **sizes)
    with pytest.raises(RuntimeError, match=f"^{name}: .*{rule}"):
        getattr(torch_npu, name)(**call)


def test_decode_takes_one_token_a_request(torch_npu):
    call, _ = cases.paged_call(SPLITFUSE)
    del call["mask"], call["seq_len"]
    with pytest.raises(RuntimeError, match="26 tokens for 3 requests"):
        torch_npu._npu_paged_attention(**call)
