"""Every attention candidate against attention written out in full, over random batches."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ascend_overlay.devices import batch as batch_module
from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.cpu import attention as host_attention
from ascend_overlay.devices.kernels import AttentionInputs
from ascend_overlay.devices.native import grouping
from ascend_overlay.devices.op import TOLERANCE
from ascend_overlay.devices.ops.attention import compare_paged
from ascend_overlay.devices.ops.samples import Samples
from ascend_overlay.devices.verification.confirm import KernelResolver, largest_error
from ascend_overlay.kv_cache.allocation import allocate_layer
from ascend_overlay.runner.attention.paged_metadata import AttentionMetadata, PagedKernels
from ascend_overlay.simulator.card import CARD
from tests.devices.shapes import candidates, shape_for


def _compare(device, shape, kernel, query_lens, context_lens):
    return compare_paged(Samples(device, shape.dtype), shape, kernel, query_lens, context_lens)


def _confirmed(device, shape):
    return PagedKernels(KernelResolver(device), shape)


def _assert_all_agree(device, shape, role, query_lens, context_lens):
    for candidate in candidates(device, role, shape):
        if not candidate.documented:  # the simulator refuses it
            continue
        outcome = _compare(device, shape, candidate.kernel, query_lens, context_lens)
        assert largest_error(outcome) <= TOLERANCE[shape.dtype], candidate.name


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("role", ["decode", "prefill", "chunked_prefill"])
def test_random_batches(device, role, seed):
    random = np.random.default_rng(seed)
    kv_heads = int(random.integers(1, 4))
    shape = shape_for(
        device,
        num_heads=kv_heads * int(random.integers(1, 4)),
        num_kv_heads=kv_heads,
        head_size=int(random.choice([16, 64, 80, 128])),
        block_size=int(random.choice([128] if device.name == "Ascend A2/A3" else [16, 48, 128])),
    )
    contexts = (2 ** random.uniform(0, 9.5, random.integers(1, 9))).astype(int)
    queries = {
        "decode": np.ones_like(contexts),
        "prefill": contexts,
        "chunked_prefill": random.integers(1, contexts + 1),
    }
    _assert_all_agree(device, shape, role, queries[role].tolist(), contexts.tolist())


def test_batches_that_take_several_calls(device, monkeypatch):
    monkeypatch.setattr(batch_module, "MAX_KEPT_BYTES", 0)
    monkeypatch.setattr(grouping, "_MAX_GATHERED", 128 * 100)
    if device.torch_type == "npu":
        from ascend_overlay.devices.npu.ascend_310p import attention as attention_310p

        monkeypatch.setattr(attention_310p, "_MAX_MASK_ELEMENTS", 48 * 112)
    queries, contexts = [70, 2, 3, 33, 1, 40], [100, 2, 50, 40, 60, 60]
    _assert_all_agree(
        device, shape_for(device, block_size=128), "chunked_prefill", queries, contexts
    )


def test_a_decode_with_too_many_scores_to_index(cpu, monkeypatch):
    monkeypatch.setattr(host_attention, "_MAX_SCORES", 100)
    monkeypatch.setattr(host_attention, "Scores", None)
    _assert_all_agree(cpu, shape_for(cpu), "decode", [1, 1], [90, 7])


class _Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


def _decode(kernels, contexts, stale=0.0):
    """The output of one layer's decode step, and how many torch operators it took."""
    device, shape, count = kernels.device, kernels.shape, len(contexts)
    table = np.arange(count * 8, dtype=np.int32).reshape(count, 8)
    batch = Batch(np.ones(count, int), np.array(contexts), table, shape.block_size)
    cache = allocate_layer(device, (shape.page,) * 2, count * 8, kernels.blocks)
    used = np.concatenate([128 * row + np.arange(n) for row, n in enumerate(contexts)])
    query, key, rows = (
        torch.ones(size, dtype=shape.dtype, device=device.torch_device)
        for size in ((count, 4, 64), (count, 2, 64), (len(used), 128))
    )
    for blocks in cache:
        device.write_slots(blocks.fill_(stale), device.upload(used, torch.int64), rows)
    out = torch.zeros_like(query)
    with _Operators() as operators:
        step = AttentionMetadata(
            device, batch, batch.slots(batch.context_lens[:, None] - 1).ravel()
        )
        step.run(kernels, AttentionInputs(query, key, key, out, cache, 0.125))
    return out.cpu().float(), operators.count


def test_a_decode_step_does_not_loop_over_requests(cpu):
    kernels = _confirmed(cpu, shape_for(cpu))
    assert _decode(kernels, range(65, 67))[1] == _decode(kernels, range(65, 128))[1]


def test_a_decode_step_is_one_kernel_on_the_310p(npu):
    from ascend_overlay.simulator import counters

    kernels = _confirmed(npu, shape_for(npu))
    counters.reset()
    _decode(kernels, range(1, 128))
    assert counters.snapshot()["launches"]["_npu_paged_attention"] == 1


def test_more_requests_than_an_operator_takes(npu):
    shape = shape_for(npu, num_heads=1, num_kv_heads=1, head_size=16)
    kernels = _confirmed(npu, shape)

    def whole_step(batch):
        positions = batch.positions().reshape(-1, 2)
        return partial(AttentionMetadata(npu, batch, batch.slots(positions).ravel()).run, kernels)

    outcome = _compare(npu, shape, whole_step, [2] * 2003, [3] * 2003)
    assert largest_error(outcome) <= TOLERANCE[shape.dtype]


def test_stale_nan_beyond_the_context_is_never_read(device):
    kernels = _confirmed(device, shape_for(device))
    out, _ = _decode(kernels, [1, 17, 60], stale=torch.nan)
    torch.testing.assert_close(out, torch.ones_like(out))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("head_size", "block_size"), [(64, 128), (256, 64), (192, 64), (64, 16)])
def test_chunks_beyond_the_310ps_fixed_mask_are_causal(npu, head_size, block_size, seed):
    shape = shape_for(npu, num_heads=1, num_kv_heads=1, head_size=head_size, block_size=block_size)
    random = np.random.default_rng(seed)
    queries, contexts = random.integers(1, 300, 3).tolist(), random.integers(2000, 2400, 3).tolist()
    _assert_all_agree(npu, shape, "chunked_prefill", queries, contexts)
    best = candidates(npu, "chunked_prefill", shape)[0].name
    assert best.endswith("_v2") == ((head_size, block_size) in [(64, 128), (256, 64)])


def test_cutting_requests_in_two_keeps_splitfuse_within_its_requests(npu, monkeypatch):
    from ascend_overlay.devices.npu.ascend_310p import attention as attention_310p

    monkeypatch.setattr(attention_310p, "MAX_REQUESTS", 3)
    monkeypatch.setattr(CARD, "chip", replace(CARD.chip, splitfuse_max_requests=3))
    shape = shape_for(npu, num_heads=1, num_kv_heads=1, block_size=128)
    _assert_all_agree(npu, shape, "chunked_prefill", [9] * 3, [2050] * 3)


def test_a_long_fresh_prompt_takes_flash_v3_beside_any_other(npu):
    from ascend_overlay.simulator import counters

    shape = shape_for(npu, num_heads=1, num_kv_heads=1, block_size=128)
    kernels = _confirmed(npu, shape)
    queries, contexts = [1, 30, 2100], [9, 50, 2100]

    def whole_step(batch):
        slots = batch.block_table.repeat(queries, 0)[range(2131), batch.positions() // 128] * 128
        counters.reset()
        return partial(AttentionMetadata(npu, batch, slots + batch.positions() % 128).run, kernels)

    outcome = _compare(npu, shape, whole_step, queries, contexts)
    assert largest_error(outcome) <= TOLERANCE[shape.dtype]
    assert [name for name in counters.snapshot()["launches"] if "attention" in name] == [
        "_npu_paged_attention",
        "_npu_paged_attention_splitfuse_v2",
        "_npu_flash_attention_v3",
    ]
