"""Checks the counts of bytes and arithmetic against figures worked out by hand."""

import pytest
import torch
from torch.nn import functional

from ascend_overlay.simulator import counters
from tests.simulator.cases import DECODE, FLASH_V3, WRITE, attention_call, ints, nz, write_call


def traffic(action, *arguments, **options):
    """By kernel: the bytes read, the bytes written, and the arithmetic."""
    counters.reset()
    action(*arguments, **options)
    counts = [counters.snapshot()[key] for key in ("bytes_read", "bytes_written", "flops")]
    return {name: tuple(each.get(name, 0) for each in counts) for name in counts[0] | counts[1]}


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype).npu()


# x is float16 [100, 8], so 1,600 bytes in rows of 16. i is int64 [3], so 24 bytes.
ATEN = {
    "add": (lambda x, i: x + x[0], (1600 + 16, 1600, 800)),
    "mul": (lambda x, i: x * x[:1].expand(100, 8), (1600 + 16, 1600, 800)),
    "mul_": (lambda x, i: x[:, ::2].mul_(2), (800, 800, 400)),
    "sub": (lambda x, i: torch.sub(x[:2], 1, out=x[2:4]), (32, 32, 16)),
    "sum": (lambda x, i: x.sum(1), (1600, 200, 800)),
    "zero_": (lambda x, i: x.zero_(), (0, 1600, 0)),
    "copy_": (lambda x, i: x.float(), (1600, 3200, 0)),
    "cat": (lambda x, i: torch.cat([x, x[:10]]), (1760, 1760, 0)),
    "mm": (lambda x, i: x[:3] @ x.T, (48 + 1600, 600, 2 * 3 * 8 * 100)),
    "addmm": (lambda x, i: torch.addmm(x[:, 0], x[:3], x.T), (200 + 48 + 1600, 600, 4800)),
    "bmm": (lambda x, i: x.view(2, 50, 8) @ x[:16].view(2, 8, 8), (1600 + 256, 1600, 12800)),
    "index_select": (lambda x, i: functional.embedding(i, x), (48 + 24, 48, 0)),
    "index": (lambda x, i: x[:, i], (600 + 24, 600, 0)),
    "gather": (lambda x, i: x.gather(1, i[:, None]), (6 + 24, 6, 0)),
    "index_copy_": (lambda x, i: x[:50].index_copy_(0, i, x[50:53]), (48 + 24, 48, 0)),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[50:53]), (1600 + 48 + 24, 1600, 0)),
    "index_add_": (lambda x, i: x[:50].index_add_(0, i, x[50:53]), (48 + 48 + 24, 48, 24)),
    "_index_put_impl_": (lambda x, i: x[:50].index_put_((i, i), x[50, :3]), (6 + 48, 6, 0)),
    "scatter_": (lambda x, i: x.scatter_(1, i[:, None], 2.0), (24, 6, 0)),
}


@pytest.mark.parametrize("name", ATEN)
def test_torchs_operators(torch_npu, name):
    action, expected = ATEN[name]
    x, i = ones(100, 8), torch.tensor([5, 0, 7]).npu()
    assert traffic(action, x, i) == {f"aten::{name}": expected}


def test_a_plain_kernel_reads_its_arguments_and_writes_its_results(torch_npu):
    found = traffic(torch_npu.npu_rms_norm, ones(4, 64), ones(64))
    assert found == {"npu_rms_norm": (512 + 128, 512 + 4 * 4, 256)}


def test_a_strided_input_and_an_nz_one_are_copied_first(torch_npu):
    found = traffic(torch_npu.npu_swiglu, ones(4, 128)[:, :64])
    assert found == {"aten::copy_": (512, 512, 0), "npu_swiglu": (512, 256, 256)}
    tiles = nz(torch.ones(20, 16).half())  # padded to 32 rows
    assert traffic(torch.neg, tiles[0]) == {"TransData": (1024, 1024, 0), "aten::neg": (32, 32, 16)}


def test_paged_attention_reads_the_blocks_in_use(torch_npu):
    call, _ = attention_call(DECODE, contexts=(37, 16, 20))  # 3 + 1 + 2 of 9 blocks
    block, query, table, lengths = 16 * 2 * 32 * 2, 3 * 4 * 32 * 2, 9 * 4, 3 * 4
    read, flops = 2 * 6 * block + query + table + lengths, 4 * (37 + 16 + 20) * 4 * 32
    assert traffic(getattr(torch_npu, DECODE), **call) == {DECODE: (read, query, flops)}


def test_attention_counts_two_products_for_each_query_and_key(torch_npu):
    call, _ = attention_call(FLASH_V3, lengths=(20, 3))
    _, written, flops = traffic(getattr(torch_npu, FLASH_V3), **call)[FLASH_V3]
    assert (written, flops) == (23 * 4 * 32 * 2, 4 * (20 * 20 + 3 * 3) * 4 * 32)


def test_a_cache_write_writes_its_slots(torch_npu):
    token = 2 * 32 * 2  # one of the three has no slot
    found = traffic(getattr(torch_npu, WRITE), **write_call())
    assert found == {WRITE: (2 * 3 * token + 3 * 4, 2 * 2 * token, 0)}


def test_a_grouped_matmul_reads_the_experts_that_have_tokens(torch_npu):
    weights, ends = nz(torch.ones(4, 32, 16).half()), ints([2, 2, 2, 5]).long()
    options = {"group_list": ends, "split_item": 2, "group_type": 0}
    found = traffic(torch_npu.npu_grouped_matmul, [ones(5, 32)], [weights], **options)
    assert found == {"npu_grouped_matmul": (320 + 2 * 1024 + 32, 160, 2 * 5 * 32 * 16)}


def test_a_replay_counts_as_its_kernels_and_a_capture_as_nothing(torch_npu):
    x, graph = ones(10, 8), torch.npu.NPUGraph()

    def capture():
        with torch.npu.graph(graph):
            (x + 1).sum()

    assert traffic(capture) == {}
    assert traffic(graph.replay) == {"aten::add": (160, 160, 80), "aten::sum": (160, 2, 80)}
